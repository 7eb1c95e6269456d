"""Exact kernels of infinitely wide neural networks, and models fitted with them.

Only the names in `__all__` are public. They load on first use, so that importing the package is instant.
"""

from importlib import import_module

from widelimit import _aliases  # noqa: F401
from widelimit._util import forking as _forking  # noqa: F401  # it must be in place before any name loads

TYPE_CHECKING = False  # importing typing would take as long as all the rest

if TYPE_CHECKING:
    from widelimit import datasets, function_space, plot
    from widelimit._util.errors import (
        AccuracyError,
        ArchitectureError,
        FileFormatError,
        MissingExtraError,
        ResourceError,
        SingularMatrixWarning,
        WidelimitError,
    )
    from widelimit.analysis.dynamics import Dynamics, Prediction
    from widelimit.auto.estimators import AutoClassifier, AutoRegressor
    from widelimit.data.preprocessing import ZCA, Standardize
    from widelimit.data.reading import read
    from widelimit.data.sampling import subsample
    from widelimit.empirical.kernel import EmpiricalKernel
    from widelimit.empirical.linearized import linearize
    from widelimit.empirical.matrices import empirical_nngp, empirical_ntk
    from widelimit.empirical.twin import to_torch
    from widelimit.estimators.kernel_models import KernelClassifier, KernelRegressor
    from widelimit.features.composed import Composed
    from widelimit.features.patch_features import PatchFeatures
    from widelimit.features.random_features import RandomFeatures
    from widelimit.kernels.classic import Linear, Rbf
    from widelimit.kernels.neural import Kernel
    from widelimit.matrices.base import Gram
    from widelimit.networks.activations import (
        Abs,
        Cos,
        Elementwise,
        Erf,
        Gelu,
        Identity,
        LeakyRelu,
        NormalizedRff,
        Relu,
        Rff,
        Sin,
        Tanh,
    )
    from widelimit.networks.layers import AvgPool, Conv, Dense, Flatten, GlobalAvgPool, LayerNorm, Residual, Serial
    from widelimit.networks.presets import mlp, myrtle
    from widelimit.networks.serialization import from_json, to_json
    from widelimit.planning.gram import gram
    from widelimit.saving.files import load, save
    from widelimit.solvers.boosting import Boosting
    from widelimit.solvers.cholesky import Cholesky
    from widelimit.solvers.conjugate_gradient import ConjugateGradient
    from widelimit.solvers.flow import GradientFlow
    from widelimit.solvers.interface import Solution, solve

__version__ = "0.1.0"

__all__ = [
    "ZCA",
    "Abs",
    "AccuracyError",
    "ArchitectureError",
    "AutoClassifier",
    "AutoRegressor",
    "AvgPool",
    "Boosting",
    "Cholesky",
    "Composed",
    "ConjugateGradient",
    "Conv",
    "Cos",
    "Dense",
    "Dynamics",
    "Elementwise",
    "EmpiricalKernel",
    "Erf",
    "FileFormatError",
    "Flatten",
    "Gelu",
    "GlobalAvgPool",
    "GradientFlow",
    "Gram",
    "Identity",
    "Kernel",
    "KernelClassifier",
    "KernelRegressor",
    "LayerNorm",
    "LeakyRelu",
    "Linear",
    "MissingExtraError",
    "NormalizedRff",
    "PatchFeatures",
    "Prediction",
    "RandomFeatures",
    "Rbf",
    "Relu",
    "Residual",
    "ResourceError",
    "Rff",
    "Serial",
    "Sin",
    "SingularMatrixWarning",
    "Solution",
    "Standardize",
    "Tanh",
    "WidelimitError",
    "datasets",
    "empirical_nngp",
    "empirical_ntk",
    "from_json",
    "function_space",
    "gram",
    "linearize",
    "load",
    "mlp",
    "myrtle",
    "plot",
    "read",
    "save",
    "solve",
    "subsample",
    "to_json",
    "to_torch",
]

_NAMES_BY_MODULE = {
    "_util.errors": (
        "AccuracyError ArchitectureError FileFormatError MissingExtraError "
        "ResourceError SingularMatrixWarning WidelimitError"
    ),
    "data.preprocessing": "Standardize ZCA",
    "data.reading": "read",
    "data.sampling": "subsample",
    "empirical.matrices": "empirical_nngp empirical_ntk",
    "empirical.linearized": "linearize",
    "empirical.twin": "to_torch",
    "kernels.classic": "Linear Rbf",
    "features.composed": "Composed",
    "empirical.kernel": "EmpiricalKernel",
    "kernels.neural": "Kernel",
    "features.patch_features": "PatchFeatures",
    "features.random_features": "RandomFeatures",
    "matrices.base": "Gram",
    "planning.gram": "gram",
    "auto.estimators": "AutoClassifier AutoRegressor",
    "analysis.dynamics": "Dynamics Prediction",
    "estimators.kernel_models": "KernelClassifier KernelRegressor",
    "saving.files": "load save",
    "networks.activations": "Abs Cos Elementwise Erf Gelu Identity LeakyRelu NormalizedRff Relu Rff Sin Tanh",
    "networks.layers": "AvgPool Conv Dense Flatten GlobalAvgPool LayerNorm Residual Serial",
    "networks.presets": "mlp myrtle",
    "networks.serialization": "from_json to_json",
    "solvers.boosting": "Boosting",
    "solvers.cholesky": "Cholesky",
    "solvers.conjugate_gradient": "ConjugateGradient",
    "solvers.flow": "GradientFlow",
    "solvers.interface": "Solution solve",
}
_SUBMODULES = ("datasets", "function_space", "plot")


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return import_module(f"widelimit.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names.split():
            from widelimit._util.errors import MissingExtraError
            from widelimit._util.extras import require_extra

            try:
                if module.startswith("empirical.") and name != "EmpiricalKernel":
                    require_extra("torch", "torch")
                globals()[name] = getattr(import_module(f"widelimit.{module}"), name)
            except MissingExtraError as error:  # only a call fails, so that `import *` and help() work without extras
                return _failing(error)
            return globals()[name]
    raise AttributeError(f"module 'widelimit' has no attribute {name!r}")


def _failing(error: Exception) -> object:
    def call(*args: object, **kwargs: object) -> None:
        raise error.with_traceback(None)

    return call


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
