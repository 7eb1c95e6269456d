"""What writing and reading agree on. Only the types listed here are ever written or built."""

import dataclasses
import inspect

import numpy as np

import widelimit as wl
from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit.data.tables.encoding import TableEncoding
from widelimit.estimators.base import KernelModel
from widelimit.kernels.algebra import KernelProduct, KernelSum, ScaledKernel
from widelimit.kernels.users import as_kernel

_FEATURES = (wl.RandomFeatures, wl.SmallNetworks, wl.PatchFeatures, wl.Pretrained)
_KERNELS = (wl.Kernel, wl.Linear, wl.Rbf, wl.Composed, *_FEATURES)
_ALGEBRA = (KernelSum, KernelProduct, ScaledKernel)
_SOLVERS = (wl.Cholesky, wl.ConjugateGradient, wl.Boosting, wl.GradientFlow)
ESTIMATORS = (wl.KernelRegressor, wl.KernelClassifier, wl.AutoRegressor, wl.AutoClassifier, wl.ZCA, wl.Standardize)
_PARTS = (*_KERNELS, *_ALGEBRA, *_SOLVERS, *ESTIMATORS, TableEncoding)
TYPES: dict[str, type] = {kind.__name__: kind for kind in _PARTS}
SPARSE_PARTS = ("data", "indices", "indptr")  # of compressed rows, the form in which models keep them
_WITNESS_TOLERANCE = 1e-3  # on another device, a rounding may take a ReLU to its other side
_WHERE_WORK_RUNS = ("engine", "memory", "store", "client")  # these belong to a machine, not to a model


def saved_settings(kind: type) -> list[str]:
    return [name for name in inspect.signature(kind).parameters if name not in _WHERE_WORK_RUNS]


def learned_fields(kind: type) -> set[str]:
    """What a frozen value has learned: the fields that are no arguments."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {field.name for field in fields if not field.init}


def witness(model: KernelModel) -> Array:
    """Equal weights do not make equal code, so a module is also known by what it gives for two training samples."""
    training = model._training_set()
    x, form = training.samples.part(slice(2)), training.kernel._feature_form
    if form:  # the model has weights for the columns, whose signs and order the kernel would not show
        return form.map._columns(x, training.samples.feature_blocks(form)[0], training.memory)
    return training.kernel._matrix(x, None, None, training.memory)


def check_witness(model: KernelModel, expected: Array) -> None:
    tolerance = max(_WITNESS_TOLERANCE, 2 * as_kernel(model.kernel_).precision) * np.abs(expected).max()
    if np.abs(witness(model) - expected).max() > tolerance:
        raise WidelimitError(
            "The module has this model's weights, but its gradients are not those of the fit. Its code, its settings "
            "or the output function differ. Use the original ones, or fit again."
        )
