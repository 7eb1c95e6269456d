"""Which samples a fitted model can predict. They may be of another size wherever its kernel allows that."""

from typing import Any

import numpy as np

from widelimit._util.checks import Array, samples, shape_text
from widelimit._util.errors import WidelimitError, prefixed
from widelimit._util.ragged import Ragged, one_of_each_shape
from widelimit._util.rows import is_sparse
from widelimit.data.validation import matching_samples
from widelimit.kernels.base import BaseKernel
from widelimit.kernels.users import as_kernel
from widelimit.matrices.samples import Samples


def restored(x_train: Any) -> Any:
    """Checked samples, from the plain form in which a model keeps them."""
    return samples("X", x_train) if is_sparse(x_train) else Ragged(x_train) if x_train.dtype == object else x_train


def new_samples(model: Any, X: object) -> Array:
    """Checked, as a whole and against the training samples."""
    if isinstance(model.kernel_, str):
        return matching_samples(model, X, model.memory)
    kernel, step = as_kernel(model.kernel_), model.preprocess_
    x = matching_samples(model, X, model.memory, any_size=_takes_other_sizes(kernel, model.input_shape_))
    new = Samples(x, step).for_checks
    if not isinstance(x, Ragged) and x.shape[1:] == model.input_shape_:
        kernel._check_samples("X", new)
        return x
    train = restored(model.x_train_)
    name = type(model).__name__
    context = f"{name} was fitted on samples of shape {shape_text(train)}, but these have shape {shape_text(x)}."
    with prefixed(context if None not in model.input_shape_ else ""):
        kernel._check_samples("X", new)
    known = Samples(one_of_each_shape(train) if isinstance(train, Ragged) else train, step)
    kernel._check_sizes(new, known.for_checks, context)
    return x


def _takes_other_sizes(kernel: BaseKernel, shape: tuple[Any, ...]) -> bool:
    """Rows of another length must be tokens. For a table they are a mistake, which scikit-learn has words for."""
    if None in shape or len(shape) > 1:
        return None in shape or kernel._takes_unequal_sizes
    try:
        kernel._check_sizes(np.zeros((1, *shape)), np.zeros((1, shape[0] + 1)), "")
    except WidelimitError:
        return False
    return True
