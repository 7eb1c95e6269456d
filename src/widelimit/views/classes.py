"""Each class's count, precision and recall, and what its samples were taken for."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array
from widelimit.views.evaluation import Classified, sorted_classes

_MOST_CLASSES, _MOST_CONFUSIONS = 1000, 5


class ClassScore(NamedTuple):
    name: str
    count: int  # type: ignore[assignment]
    right: int
    predicted: int  # how many samples of any class were given this one
    taken_for: list[tuple[str, int]]  # the commonest first. With `right`, they add up to `count`


def class_scores(evaluation: Classified) -> list[ClassScore]:
    """In the order of the confusion matrix. Of too many classes, those with the fewest mistakes share the last row."""
    truth, predicted, names = evaluation.truth, evaluation.predicted, evaluation.class_texts
    wrong = truth != predicted
    counts, right, given = (np.bincount(one, minlength=len(names)) for one in (truth, truth[~wrong], predicted))
    present = np.union1d(truth, predicted)
    listed, rest = np.split(present[np.argsort((right - counts)[present], kind="stable")], [_MOST_CLASSES])
    confusions = _confusions(truth[wrong], predicted[wrong], names)
    scores = [
        ClassScore(names[at], counts[at], right[at], given[at], _commonest(confusions[at]))
        for at in sorted_classes(listed, evaluation.classes)
    ]
    if len(rest):
        scores.append(ClassScore(others_text(len(rest)), counts[rest].sum(), right[rest].sum(), given[rest].sum(), []))
    return scores


def others_text(count: int) -> str:
    return f"({count:,} other class{'es' * (count > 1)})"


def _confusions(truth: Array, predicted: Array, names: list[str]) -> dict[int, list[tuple[str, int]]]:
    pairs, counts = np.unique(np.column_stack([truth, predicted]), axis=0, return_counts=True)
    found = defaultdict(list)
    for at in np.argsort(-counts, kind="stable"):
        found[pairs[at, 0]].append((names[pairs[at, 1]], counts[at]))
    return found


def _commonest(confusions: list[tuple[str, int]]) -> list[tuple[str, int]]:
    first, rest = confusions[:_MOST_CONFUSIONS], confusions[_MOST_CONFUSIONS:]
    return [*first, (others_text(len(rest)), sum(count for _, count in rest))] if len(rest) > 1 else confusions
