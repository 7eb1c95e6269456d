"""Any of our fitted models, seen as its preparation and the kernel model at its end."""

from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit.auto.base import AutoModel
from widelimit.auto.inputs import plain_labels
from widelimit.data.request import Inputs
from widelimit.data.tables.encoding import TableEncoding
from widelimit.data.tables.spellings import cell_text, positions
from widelimit.estimators.kernel_models import KernelClassifier, KernelRegressor

Label: TypeAlias = str | float
Predictor: TypeAlias = KernelClassifier | KernelRegressor
Model: TypeAlias = AutoModel | Predictor


def flattened(model: BaseEstimator) -> list[BaseEstimator]:
    if isinstance(model, Pipeline):
        return [leaf for _, step in model.steps if step not in (None, "passthrough") for leaf in flattened(step)]
    return [model]


@dataclass(frozen=True)
class Fitted:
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
        return cls(steps, last, last._placed if isinstance(last, AutoModel) else last)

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
    def target_name(self) -> str | None:
        return getattr(self.last, "target_name_", None)

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(getattr(self.first, "feature_names_in_", ()))  # scikit-learn sets it only for named columns

    @property
    def preprocessing(self) -> list[BaseEstimator]:
        return [step for step in (*self.steps, self.estimator.preprocess_) if step is not None]

    @property
    def training_rows(self) -> Array:
        """Where each of `x_train_` stood in the user's data."""
        chosen, support = getattr(self.last, "training_rows_", None), self.estimator.support_
        return support if chosen is None else chosen[support]

    def inputs(self, x: Inputs) -> Array:
        """What the estimator takes."""
        for step in self.steps:
            x = step.transform(x)
        return self.auto._inputs(x) if self.auto else x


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
