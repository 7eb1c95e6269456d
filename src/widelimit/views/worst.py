"""The worst mistakes of an evaluation, each with the training samples that caused it, or else those most like it."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit._util.progress import Progress
from widelimit._util.rows import plain
from widelimit.auto.backbones import as_pictures, reduced
from widelimit.views.evaluation import Classified, Evaluation, Fitted, Regressed, taken
from widelimit.views.previews import LARGEST_SIDE, first_cells, painter
from widelimit.views.sheets import are_pictures

_log = logging.getLogger(__name__)
_SHOWN_PICTURES, _SHOWN_ROWS = 5, 3
_MOST_FACTORED = 10_000  # training samples; influence needs their whole matrix, which costs as much as the fit


@dataclass(frozen=True)
class Neighbour:
    place: str  # in the training data
    score: str  # its share of the push towards the mistake, or its similarity
    target: str | None  # older model files lack it
    picture: str | None


@dataclass(frozen=True)
class Mistake:
    sample: str
    target: str | None  # the one that is furthest off, if there are several
    truth: str
    predicted: str
    confidence: str  # of the prediction
    picture: str | None
    cells: list[tuple[str, str]]  # the first columns of a table's row
    neighbours: list[Neighbour]


class Worst(NamedTuple):
    mistakes: list[Mistake]
    why_no_influence: str | None = None  # the neighbours are then the most similar samples


_Scored = list[dict[int, str]]  # for each mistake, rows of `x_train_` and their scores, best first


def worst_mistakes(evaluation: Evaluation, count: int, progress: Progress) -> Worst:
    rows, samples, estimator = evaluation.worst(count), evaluation.samples, evaluation.model.estimator
    if not len(rows):
        return Worst([])
    inputs = taken(samples.inputs, rows)
    verdicts = [
        (_of_class(evaluation, row) if isinstance(evaluation, Classified) else _of_number(evaluation, row))
        for row in rows
    ]
    shown, trained = _pictures(evaluation, rows, inputs)
    pictured = bool(shown)
    wanted, reason = min(_SHOWN_PICTURES if pictured else _SHOWN_ROWS, len(estimator.support_)), None
    try:
        others = _causes(evaluation.model, inputs, np.array([one.wrong_way for one in verdicts]), wanted, progress)
    except WidelimitError as error:
        others, reason = _most_similar(evaluation.model, inputs, wanted, progress), str(error)
    places = [other for scores in others for other in scores]
    paint = painter(*shown, *(trained[places] if trained is not None and places else ())) if pictured else None
    trained_at = evaluation.model.training_places
    identifiers = encoding.identifiers if (encoding := evaluation.model.encoding) else ()

    mistakes = []
    for at, (row, verdict) in enumerate(zip(rows, verdicts, strict=True)):
        neighbours = [
            Neighbour(
                trained_at.name(other, "row"),
                score,
                None if estimator.y_train_ is None else verdict.target_of(other),
                paint(trained[other]) if paint and trained is not None else None,
            )
            for other, score in others[at].items()
        ]
        cells = [] if pictured else first_cells(samples.given, row, identifiers)
        said = verdict.target, verdict.truth, verdict.predicted, verdict.confidence
        picture = paint(shown[at]) if paint else None
        mistakes.append(Mistake(samples.places.name(row, "sample"), *said, picture, cells, neighbours))
    return Worst(mistakes, reason)


def _causes(model: Fitted, inputs: Array, wrong_ways: Array, count: int, progress: Progress) -> _Scored:
    """Those that pushed each prediction furthest the wrong way, with their shares of the push of all that did."""
    estimator = model.auto._of_real_samples() if model.auto else model.estimator
    if reason := estimator._why_no_influence():
        raise WidelimitError(reason)
    if len(estimator.support_) > _MOST_FACTORED:
        raise WidelimitError(f"For more than {_MOST_FACTORED:,} training samples, it is computed only by influence(X).")
    if not estimator._costly.keys() & {"regression", "posterior"}:
        _log.info("Looking for the causes of the mistakes, which need the training matrix.")
    pushes = estimator._influence(estimator._matching(inputs), wrong_ways, progress).clip(0)
    return [
        {at: _share_text(push[at] / push.sum()) for at in np.argsort(-push, kind="stable")[:count] if push[at]}
        for push in pushes
    ]


def _most_similar(model: Fitted, inputs: Array, count: int, progress: Progress) -> _Scored:
    if not model.has_diagonal:
        return [{}] * len(inputs)
    found = zip(*model.estimator.most_similar(inputs, count, progress=progress), strict=True)
    return [dict(zip(rows, map(similarity_text, similarities), strict=True)) for rows, similarities in found]


def _pictures(evaluation: Evaluation, rows: Array, inputs: Array) -> tuple[list[Array], Array | None]:
    """Those of these rows, if the samples are pictures, and the training samples', if the model has kept them."""
    model = evaluation.model
    if not (model.auto and model.embedder):
        return list(plain(inputs)) if are_pictures(inputs.shape[1:]) else [], model.estimator.x_train_
    small = list(reduced(as_pictures(evaluation.samples.given)[np.sort(rows)], LARGEST_SIDE))
    return [small[rank] for rank in rows.argsort().argsort()], model.auto.thumbnails_


class _Verdict(NamedTuple):
    truth: str
    predicted: str
    target_of: Callable[[int], str]  # a training sample
    confidence: str
    wrong_way: Array  # the weights of the outputs in a sum that grows with the mistake
    target: str | None = None


def _of_class(evaluation: Classified, row: int) -> _Verdict:
    shares, names = evaluation.probabilities[row], evaluation.class_texts
    truth, predicted, outputs = evaluation.truth[row], shares.argmax(), np.arange(len(shares))
    wrong_way = 1.0 * (outputs == predicted) - (outputs == truth)

    def class_of(other: int) -> str:
        return names[evaluation.classes.index(np.asarray(evaluation.model.estimator.y_train_)[other])]

    return _Verdict(names[truth], names[predicted], class_of, f"p = {shares.max():.2f}", wrong_way)


def _of_number(evaluation: Regressed, row: int) -> _Verdict:
    truth, predicted, at = evaluation.truth[row], evaluation.predicted[row], evaluation.relative_errors[row].argmax()
    model, samples, error = evaluation.model, evaluation.samples, abs(truth[at] - predicted[at])
    spelled = "" if samples.target_texts is None else str(samples.target_texts[row])

    def written(number: float, detail: float = 0) -> str:
        """In the manner of the true value that it stands beside."""
        scale, sign = (100, "%") if "%" in spelled else (1, "")
        return samples.number_text(scale * number, scale * detail) + sign

    def target_of(other: int) -> str:
        if model.auto and model.auto.target_texts_ is not None:
            return model.auto.target_texts_[other]
        return written(float(np.ravel(np.asarray(model.estimator.y_train_)[other])[at]), error)

    return _Verdict(
        spelled or written(truth[at], error),
        written(predicted[at], error),
        target_of,
        "" if evaluation.std is None else f"std {written(evaluation.std[row, at])}",
        np.sign(predicted - truth) * (np.arange(len(truth)) == at),
        evaluation.targets[at] if len(evaluation.targets) > 1 else None,
    )


def _share_text(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0995 else f"{share:.1%}"


def similarity_text(similarity: float) -> str:
    """A smooth kernel finds all samples alike to several digits, so the decimals go on until they differ from 1."""
    decimals = 1 - math.floor(math.log10(1 - similarity)) if similarity < 1 - 1e-9 else 0
    return f"{similarity:.{min(max(3, decimals), 7)}f}"
