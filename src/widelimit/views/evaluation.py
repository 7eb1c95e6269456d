"""A fitted model as the views see it, and its predictions on labelled samples, computed once for all that is shown."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from widelimit._util import checks
from widelimit._util.arguments import argument
from widelimit._util.checks import Array, real_array
from widelimit._util.errors import WidelimitError
from widelimit._util.progress import Progress
from widelimit._util.ragged import Ragged, as_ragged_if_needed
from widelimit._util.rows import SparseRows, is_sparse, plain
from widelimit.auto.backbones import Embedder
from widelimit.auto.base import AutoModel
from widelimit.auto.inputs import plain_labels
from widelimit.data.request import Data, Inputs
from widelimit.data.tables.encoding import TableEncoding
from widelimit.data.tables.spellings import cell_text, positions
from widelimit.estimators.kernel_models import KernelClassifier, KernelRegressor
from widelimit.estimators.scores import Score, accuracy_score, error_score
from widelimit.kernels.users import as_kernel
from widelimit.views import theme

Label: TypeAlias = str | float
Predictor: TypeAlias = KernelClassifier | KernelRegressor
Model: TypeAlias = AutoModel | Predictor


def flattened(model: BaseEstimator) -> list[BaseEstimator]:
    if isinstance(model, Pipeline):
        return [leaf for _, step in model.steps if step not in (None, "passthrough") for leaf in flattened(step)]
    return [model]


class Places(NamedTuple):
    """Where a user finds some samples."""

    values: Array
    unit: str | None = None  # as `Data.unit`

    def name(self, at: int, usual_unit: str) -> str:
        return self.values[at] if self.unit == "file" else f"{self.unit or usual_unit} {self.values[at]}"


@dataclass(frozen=True)
class Fitted:
    """Any of our fitted models, as its preparation and the kernel model at its end."""

    steps: list[BaseEstimator]  # a pipeline's leading ones
    last: Model
    estimator: Predictor

    @classmethod
    def of(cls, model: Model | Pipeline) -> Self:
        *steps, last = flattened(model)
        if not isinstance(last, Model):
            raise WidelimitError(
                f"model must be a widelimit regressor or classifier, or a pipeline that ends in one, not {last!r:.80}."
            )
        if "input_shape_" not in vars(last):
            raise WidelimitError(f"This {type(last).__name__} is not fitted. Call fit first.")
        return cls(steps, last, last._placed() if isinstance(last, AutoModel) else last)

    @property
    def first(self) -> BaseEstimator:
        return (*self.steps, self.last)[0]

    @property
    def auto(self) -> AutoModel | None:
        return self.last if isinstance(self.last, AutoModel) else None

    @property
    def encoding(self) -> TableEncoding | None:
        return self.auto.encoding_ if self.auto else None

    @property
    def embedder(self) -> Embedder | None:
        return self.auto._embedder if self.auto else None

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(getattr(self.first, "feature_names_in_", ()))  # scikit-learn sets it only for named columns

    @property
    def preprocessing(self) -> list[BaseEstimator]:
        return [step for step in (*self.steps, self.estimator.preprocess_) if step is not None]

    @property
    def has_diagonal(self) -> bool:
        """Error bars and similar samples need k(x, x), which a precomputed kernel or a user's function may lack."""
        return not isinstance(kernel := self.estimator.kernel_, str) and as_kernel(kernel)._has_diagonal

    @property
    def training_rows(self) -> Array:
        """Where each of `x_train_` stood in the user's data."""
        chosen = self.auto.training_rows_ if self.auto else None
        return self.estimator.support_ if chosen is None else chosen

    @property
    def training_places(self) -> Places:
        if self.auto and self.auto.training_places_ is not None:
            return Places(self.auto.training_places_, self.auto.place_unit_)
        return Places(self.training_rows)

    @property
    def holding_out(self) -> str | None:
        """What the fit held out together, if not single samples."""
        return str(self.auto._dependence) if self.auto and self.auto._dependence else None

    @property
    def search_method(self) -> str:
        return f"holding out {self.holding_out}" if self.holding_out else "leave-one-out"

    @property
    def dropped(self) -> dict[str, str]:
        """The columns that are no inputs, and why."""
        unused = dict.fromkeys(self.encoding.dropped if self.encoding else (), "by the fit")
        return dict(self.auto.ignored_ if self.auto else ()) | unused

    def inputs(self, x: Inputs, progress: Progress = None) -> Array:
        """What the estimator takes."""
        for step in self.steps:
            x = step.transform(x)
        return self.auto._inputs(x, progress) if self.auto else x


def taken(samples: Inputs, rows: Array) -> Inputs:
    if is_sparse(plain(samples)):
        return SparseRows.of("x", plain(samples))[rows]
    if isinstance(samples := as_ragged_if_needed("x", samples), Ragged):
        return samples[rows]
    return samples.iloc[rows] if isinstance(samples, pd.DataFrame) else np.asarray(samples)[rows]


def class_numbers(
    name: str, labels: ArrayLike, known: list[Label], *, any_spelling: bool = False
) -> tuple[Array, list[Label]]:
    """Each label's position in a list of classes, which is `known` and then any others.

    `any_spelling` is for labels from a file, where 7 and "7" are one class.
    """
    array = np.asarray(plain_labels(labels))
    if array.ndim == 0 or array.size == 0 or array.size != len(array):
        raise WidelimitError(f"{name} must have one class for each sample, not shape {array.shape}.")
    try:
        distinct, codes = np.unique(array.ravel(), return_inverse=True)
    except TypeError:
        raise WidelimitError(f"{name} mixes text with numbers or missing values. Make every class text.") from None
    if any(label != label for label in distinct.tolist()):
        raise WidelimitError(f"{name} contains NaN. Remove those samples.")
    exact = {label: at for at, label in enumerate(known)}
    found = np.array([exact.get(label, -1) for label in distinct.tolist()])
    if any_spelling:
        found = np.array(positions(map(cell_text, distinct.tolist()), list(map(cell_text, known))))
    others = distinct[found < 0].tolist()
    found[found < 0] = len(known) + np.arange(len(others))
    return found[codes], known + others


def sorted_classes(numbers: Array, classes: list[Label]) -> Array:
    """Positions in `classes`, in the order of their names."""
    return np.array(sorted(numbers, key=lambda at: (isinstance(classes[at], str), classes[at])))


@dataclass(frozen=True)
class Samples:
    given: Inputs  # as the user knows them
    inputs: Array  # as the kernel model takes them
    places: Places
    target_texts: Array | None = None  # as a file spells them
    decimal_comma: bool = False

    @classmethod
    def of_file(cls, data: Data, chosen: Array, given: Inputs, inputs: Array) -> Self:
        """`given` and `inputs` are the `chosen` samples of `data`."""
        cells = given if data.cells is None else data.cells.iloc[chosen].drop(columns=data.target)
        texts = None if (texts := data.target_texts) is None else texts[chosen]
        return cls(cells, inputs, Places(data.places[chosen], data.unit), texts, data.conventions.number == ",")

    def number_text(self, value: float, detail: float = 0) -> str:
        """With the file's decimal mark. Beside its cells, a comma between thousands would read as one."""
        text = theme.number_text(value, detail)
        return text.replace(",", "").replace(".", ",") if self.decimal_comma else text


@dataclass(frozen=True)
class Classified:
    model: Fitted
    samples: Samples
    classes: list[Label]  # the model's, and then those that only the truth has
    truth: Array  # positions in `classes`
    probabilities: Array

    @cached_property
    def predicted(self) -> Array:
        return self.probabilities.argmax(axis=1)

    @cached_property
    def class_texts(self) -> list[str]:
        """`classes`, as the samples' file first spells them."""
        texts = self.samples.target_texts
        spelled = {} if texts is None else dict(zip(self.truth[::-1].tolist(), texts[::-1].tolist(), strict=True))
        return [spelled.get(at, str(name)) for at, name in enumerate(self.classes)]

    @property
    def score(self) -> Score:
        return accuracy_score(self.truth, self.predicted)

    def worst(self, count: int) -> Array:
        """The mistakes in which the prediction's probability leads the true class's by most."""
        wrong, (rows, known) = np.flatnonzero(self.predicted != self.truth), self.probabilities.shape
        of_truth = self.probabilities[np.arange(rows), np.minimum(self.truth, known - 1)] * (self.truth < known)
        leads = self.probabilities.max(axis=1) - of_truth
        return wrong[np.argsort(-leads[wrong], kind="stable")[:count]]


@dataclass(frozen=True)
class Regressed:
    model: Fitted
    samples: Samples
    targets: list[str]
    truth: Array  # (samples, targets), like the two below
    predicted: Array
    std: Array | None
    why_no_std: str | None

    @property
    def score(self) -> Score:
        return error_score(self.truth, self.predicted)

    @property
    def relative_errors(self) -> Array:
        """In units of each target's spread, so that targets can be compared."""
        spread = self.truth.std(axis=0)
        return np.abs(self.predicted - self.truth) / np.where(np.ptp(self.truth, axis=0) > 0, spread, 1)

    def worst(self, count: int) -> Array:
        errors = self.relative_errors.max(axis=1)
        return np.argsort(-errors, kind="stable")[: min(count, np.count_nonzero(errors))]


Evaluation = Classified | Regressed


def evaluate(model: Model | Pipeline, x: Inputs, y: ArrayLike, progress: Progress) -> Evaluation:
    fitted = Fitted.of(model)
    count = len(checks.samples("x", inputs := fitted.inputs(x, progress)))
    truth, names = comparable(fitted, y)
    if len(truth) != count:
        raise WidelimitError(f"x has {count:,} samples and y has {len(truth):,}. Give each sample one target.")
    return evaluate_samples(fitted, Samples(x, inputs, Places(np.arange(count))), truth, names, progress)


def comparable(model: Fitted, y: ArrayLike, file: Path | None = None) -> tuple[Array, list[Label]]:
    """What the predictions are scored against: class numbers and the classes, or else targets and their names."""
    estimator, name = model.estimator, f"The target in {file}" if file else "y"
    if isinstance(estimator, KernelClassifier):
        known = estimator.classes_.tolist()
        truth, classes = class_numbers(name, y, known, any_spelling=bool(file))
        if truth.min() >= len(known):
            other = f", or choose another {argument('target')}" if file else ""
            raise WidelimitError(
                f"{file or 'y'}: none of its labels, such as {classes[len(known)]!r}, is one of the model's classes, "
                f"such as {known[0]!r}. Label it as the training data was{other}."
            )
        return truth, classes
    truth, columns = real_array(name, y).astype(np.float64), estimator.dual_coef_.shape[1]
    if truth[0].size != columns:
        raise WidelimitError(f"{file or 'y'} has {truth[0].size} targets per sample, but the model predicts {columns}.")
    return truth.reshape(len(truth), -1), _target_names(model, y, columns)


def evaluate_samples(
    model: Fitted, samples: Samples, truth: Array, names: list[Label], progress: Progress
) -> Evaluation:
    estimator = model.estimator
    if isinstance(estimator, KernelClassifier):
        return Classified(model, samples, names, truth, estimator.predict_proba(samples.inputs, progress=progress))
    reason = estimator._why_no_error_bars()
    if not reason and not model.has_diagonal:
        reason = "The kernel has no method diag(x)."
    predicted, *std = predictions(estimator, samples.inputs, progress, with_std=not reason)
    return Regressed(model, samples, list(map(str, names)), truth, predicted, std[0] if std else None, reason)


def predictions(estimator: KernelRegressor, x: Array, progress: Progress, *, with_std: bool) -> list[Array]:
    """The means, and perhaps the standard deviations, each as (samples, targets)."""
    result = estimator.predict(x, return_std=with_std, progress=progress)
    return [part.reshape(len(part), -1) for part in (result if isinstance(result, tuple) else [result])]


def _target_names(model: Fitted, y: ArrayLike, count: int) -> list[Label]:
    if isinstance(y, pd.DataFrame):
        return list(map(str, y.columns))
    name = getattr(y, "name", None) or model.last.target_name_ or "target"
    name = f"column {name}" if str(name).lstrip("-").isdigit() else str(name)
    return [name] if count == 1 else [f"{name} {number}" for number in range(count)]
