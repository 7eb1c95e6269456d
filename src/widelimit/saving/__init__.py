"""Model files: plain data, and nothing pickled."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sklearn.pipeline import Pipeline

from widelimit._util.array_files import read_arrays, write_arrays
from widelimit._util.atomic import check_writable, replacing
from widelimit._util.checks import file_path
from widelimit._util.errors import FileFormatError, ResourceError, WidelimitError, explained
from widelimit._util.memory import budget, require
from widelimit._util.saved import fitted_state
from widelimit.saving.parts import ESTIMATORS
from widelimit.saving.reading import Given, rebuild
from widelimit.saving.writing import describe

if TYPE_CHECKING:
    from widelimit.features.stored_modules import GivenModules

_FORMAT, _VERSION = "widelimit-model", 2


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model as one file of plain data, with no pickle and no code.

    An estimator's file holds its training samples, and not its `engine`, `memory`, `store` or `client`.

    Args:
        model: A fitted estimator, a fitted preprocessing step, or a scikit-learn `Pipeline` of them.
        path: Of the file. An old one is replaced only by a complete one.

    Examples:
        >>> import tempfile
        >>> import widelimit as wl
        >>> model = wl.KernelRegressor(wl.Linear(), ridge=1).fit([[0], [1], [2]], [10, 11, 12])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     wl.save(model, f"{folder}/line.wl")
        ...     wl.load(f"{folder}/line.wl").predict([[4]]).round(4)
        array([13.])
    """
    if not isinstance(model, Pipeline) and type(model) not in ESTIMATORS:
        raise WidelimitError(f"save takes a fitted widelimit model and then a path, not a {type(model).__name__}.")
    for step in [step for _, step in model.steps] if isinstance(model, Pipeline) else [model]:
        if type(step) in ESTIMATORS and not fitted_state(step):
            raise WidelimitError(f"This {type(step).__name__} is not fitted. Call fit before save.")
    check_writable(path := file_path("path", path))  # describing a model may take a pass over its features
    description, arrays = describe(model)
    try:
        with replacing(path) as temporary:
            write_arrays(temporary, _FORMAT, _VERSION, description, arrays)
    except OSError as error:
        raise ResourceError(
            f"Cannot write {path}: {error.strerror}. Free some disk space, or save elsewhere."
        ) from None


def load(path: str | os.PathLike[str], *, module: Any = None, output: Callable[[Any], Any] | None = None) -> Any:
    """Read a model that `save` or `widelimit fit` wrote.

    Args:
        path: A model file.
        module: The PyTorch module of a model that holds an `EmpiricalKernel` or `GradientFeatures`, or a list of them
            if it holds several. Its weights, and what it gives for two training samples, are checked.
        output: That kernel's `output`, if it was a function.

    Returns:
        The fitted model. Its kernel uses the default engine.

    Examples:
        >>> import tempfile
        >>> import widelimit as wl
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     wl.save(wl.Standardize().fit([[10], [30]]), f"{folder}/step.wl")
        ...     step = wl.load(f"{folder}/step.wl")
        >>> step.transform([[50]])
        array([[3.]])
    """
    path = file_path("path", path)
    if not path.is_file():
        raise FileFormatError(f"{path}: there is no such model file. Check the path.")
    require(path.stat().st_size, budget(None), f"Loading {path}", "Use a machine with more memory.")
    description, arrays = read_arrays(path, _FORMAT, _VERSION)
    cause = f"{path} holds a part that this widelimit does not know"
    with explained(cause, "Upgrade it.", LookupError, TypeError, RecursionError):
        return rebuild(description, Given(arrays, None if module is None else _given_modules(module, output)))


def _given_modules(module: object, output: object) -> "GivenModules":
    from widelimit.features.stored_modules import GivenModules

    return GivenModules(module, output)
