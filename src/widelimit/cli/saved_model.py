"""A model file, opened for the commands that use one."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

import widelimit as wl
from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit.auto.base import AutoModel
from widelimit.auto.recipes import on_engine
from widelimit.cli.choices import check_placement
from widelimit.cli.settings import Placement
from widelimit.data.request import Conventions, Request
from widelimit.estimators.base import KernelModel
from widelimit.views.fitted import Fitted, flattened


class SavedModel(Fitted):
    """Its estimator is set to run where the flags say."""

    @classmethod
    def open(cls, path: Path, placement: Placement) -> Self:
        check_placement(placement)
        *steps, last = flattened(wl.load(path))
        estimator = last.estimator_ if isinstance(last, AutoModel) else last
        if not isinstance(estimator, KernelModel):
            raise WidelimitError(f"{path} holds a {type(last).__name__}, which makes no predictions. Name a model.")
        estimator.kernel_ = on_engine(estimator.kernel_, placement.engine)
        return cls(steps, last, estimator.set_params(**placement.settings))

    def asking(self, request: Request) -> Request:
        """The request, for data that is read as the training data was."""
        shape, encoding = self.last.input_shape_, getattr(self.last, "encoding_", None)
        classes = getattr(self.estimator, "classes_", None)
        name = request.target or getattr(self.last, "target_name_", None)
        return replace(
            request,
            target=name,
            size=shape[:2] if isinstance(self.last, AutoModel) and len(shape) == 3 else None,
            kinds=dict(zip(encoding.names, encoding.kinds, strict=True)) if encoding and encoding.named else {},
            input_names=encoding.all_names if encoding else (),
            keep=tuple(getattr((*self.steps, self.last)[0], "feature_names_in_", ())),
            classes=None if classes is None else tuple(map(str, classes)),
            target_kind="number" if classes is None else "category" if classes.dtype.kind in "UO" else None,
            usual_conventions=Conventions(*getattr(self.last, "conventions_", ())),
        )

    def inputs(self, x: Any) -> Array:
        """What the estimator takes."""
        first, column = (*self.steps, self.last)[0], getattr(self.last, "target_name_", None) or ""
        if hasattr(x, "columns") and not isinstance(first, AutoModel):
            names = list(getattr(first, "feature_names_in_", ()))
            x = x[names] if names and set(names) <= set(x.columns) else x
        elif isinstance(x, np.ndarray) and x.shape[1:] == (first.input_shape_[0] + 1,) and column.lstrip("-").isdigit():
            x = np.delete(x, int(column), axis=1)  # an array that still has its target
        elif (*x.shape[1:], 1) == first.input_shape_:
            x = x[..., None]  # grey images, or one column
        return super().inputs(x)
