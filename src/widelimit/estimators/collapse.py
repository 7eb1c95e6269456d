"""The warning for a fit whose kernel is nearly the same for all pairs of samples."""

import warnings
from contextlib import suppress

import numpy as np

from widelimit._util.arguments import argument
from widelimit._util.errors import SingularMatrixWarning, WidelimitError
from widelimit.analysis.depth import EXTREME, Propagation, propagation
from widelimit.data.preprocessing import Standardize
from widelimit.estimators.regression import Regression
from widelimit.features.base import NetworkFeatures
from widelimit.kernels.base import BaseKernel, KernelLike
from widelimit.kernels.classic import Rbf
from widelimit.kernels.neural import Kernel
from widelimit.kernels.users import as_kernel

_SPREAD = EXTREME**-0.5  # at a kink, the NTK's distance from a constant is the square root of the NNGP's


def warn_if_constant(regression: Regression, kernel: KernelLike | str, *, takes_arrays: bool, tuned: bool) -> None:
    """A matrix that is not nearly constant costs only a look at its diagonal.

    A tuned one may be nearly constant and yet the best, so only the loss of its differences to rounding counts.
    """
    gram, diagonal = regression.gram, regression.plain._diagonal()
    may_be_constant = _is_constant(regression) if gram.centred else np.ptp(diagonal) <= _SPREAD * diagonal.max()
    lost = regression.sees_no_differences()
    leaves = _leaves(kernel) if lost or (may_be_constant and not tuned) else []
    collapsed = [found for leaf in leaves if (found := _collapse(leaf))]
    if collapsed and (lost or _is_constant(regression)):
        message = f"{collapsed[0].advice} wl.propagation(net) shows each layer."
    elif lost:
        remedy = f"Centre and scale the inputs, for example with {argument('preprocess', Standardize())}"
        remedy += ", or give Rbf a smaller sigma" * any(isinstance(leaf, Rbf) for leaf in leaves)
        message = (
            "The kernel has collapsed to a constant: to it the samples differ by little more than rounding error, so "
            f"the model can learn little. {remedy if takes_arrays else 'Make the kernel from module.double()'}."
        )
    else:
        return
    warnings.warn(message, SingularMatrixWarning, stacklevel=4)


def _is_constant(regression: Regression) -> bool:
    """Whether the mean entry is nearly the mean of the diagonal. Without an intercept, that takes a product."""
    gram, plain = regression.gram, regression.plain
    means = gram.means if gram.centred else plain._product(gram.shares[:, None])[:, 0]
    return bool(gram.shares @ means >= (1 - _SPREAD) * (gram.shares @ plain._diagonal()))


def _leaves(kernel: KernelLike | str) -> list[BaseKernel]:
    found: list[BaseKernel] = []

    def note(leaf: BaseKernel) -> BaseKernel:
        found.append(leaf)
        return leaf

    if not isinstance(kernel, str):
        as_kernel(kernel)._with_leaves(note)
    return found


def _collapse(leaf: BaseKernel) -> Propagation | None:
    """If its network does that to ordinary inputs too, so that scaling them would not help."""
    with suppress(WidelimitError):  # a few networks cannot be followed without samples
        if isinstance(leaf, Kernel | NetworkFeatures) and (found := propagation(leaf.net)).verdict == "collapses":
            return found
    return None
