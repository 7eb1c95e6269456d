"""Training seen as the motion of a function, beside the same training seen over parameters.

A function here is a callable on the samples (NumPy's or a PyTorch module), or the array of its values on them. A
model is a PyTorch module, or a function of (θ, x) written with PyTorch's operations.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, real_array
from widelimit._util.errors import WidelimitError
from widelimit.kernels.base import KernelLike
from widelimit.planning.gram import gram

if TYPE_CHECKING:
    from widelimit.analysis.landscape import Loss, Model
    from widelimit.empirical.batches import ModuleInputs

Function: TypeAlias = Callable[..., ArrayLike] | ArrayLike

__all__ = ["hessian", "inner_product", "kernel_gradient", "loss_surface", "realization", "seminorm"]


def inner_product(f: Function, g: Function, x: "ModuleInputs | None" = None) -> float:
    """⟨f, g⟩ = (1/N) Σ f(xᵢ)ᵀg(xᵢ).

    >>> inner_product(np.square, [1.0, -1.0], [1.0, 3.0])
    -4.0
    """
    first, second = _values("f", f, x), _values("g", g, x)
    if first.shape != second.shape:
        raise WidelimitError(f"f has {first.shape} samples and outputs, and g has {second.shape}.")
    return float(np.vdot(first, second) / len(first))


def seminorm(f: Function, x: "ModuleInputs | None" = None) -> float:
    """√⟨f, f⟩. It is 0 for every function that vanishes on the samples, whatever it does between them."""
    values = _values("f", f, x)
    return math.sqrt(inner_product(values, values))


def kernel_gradient(kernel: KernelLike, x: ArrayLike, cost_gradient: ArrayLike) -> Callable[[ArrayLike], Array]:
    """The function z ↦ Σᵢ k(z, xᵢ) ∂C/∂f(xᵢ). With the NTK, gradient flow moves f along its negative.

    `cost_gradient` has shape (n,) or (n, c). For C = ½‖f(x) − y‖² it is f(x) − y.
    """
    weights, count = real_array("cost_gradient", cost_gradient).astype(np.float64), gram(kernel, x).shape[0]
    if weights.ndim > 2 or len(weights) != count:
        raise WidelimitError(f"cost_gradient must have a row for each of {count:,} samples, not shape {weights.shape}.")
    return lambda z: gram(kernel, z, x) @ weights


def realization(model: "Model", theta: ArrayLike | None = None) -> Callable[["ModuleInputs"], Array]:
    """The function f_θ, from samples to float64 values. `theta` is flat, and defaults to a module's own parameters."""
    from widelimit.analysis.landscape import Landscape

    landscape = Landscape(model, theta)
    return lambda x: landscape.function_at(x)(landscape.theta).detach().cpu().numpy()


def loss_surface(
    model: "Model",
    x: "ModuleInputs",
    y: ArrayLike,
    first: ArrayLike,
    second: ArrayLike,
    *,
    theta: ArrayLike | None = None,
    directions: ArrayLike | None = None,
    loss: "Loss | None" = None,
) -> Array:
    """The loss at θ = (first[j], second[i]), at [i, j] as contour plots expect.

    A model with more than two parameters needs two `directions`, and is then taken at
    `theta` + first[j] · directions[0] + second[i] · directions[1]. `loss` is a PyTorch function of (outputs, y). The
    default is the mean squared error.
    """
    from widelimit.analysis.landscape import Landscape

    plain = theta is None and directions is None and not hasattr(model, "named_parameters")
    landscape = Landscape(model, (0, 0) if plain else theta)
    across, up = real_array("first", first).ravel(), real_array("second", second).ravel()
    return landscape.surface(landscape.loss_on(x, y, loss), across, up, directions)


def hessian(
    model: "Model", x: "ModuleInputs", y: ArrayLike, theta: ArrayLike | None = None, *, loss: "Loss | None" = None
) -> Array:
    """The second derivatives of the loss by the parameters, at `theta`. `loss` is as in `loss_surface`."""
    from widelimit.analysis.landscape import Landscape

    landscape = Landscape(model, theta)
    return landscape.hessian(landscape.loss_on(x, y, loss))


def _values(name: str, f: Function, x: "ModuleInputs | None") -> Array:
    if callable(f):
        if x is None:
            raise WidelimitError(f"{name} is a function, so it needs the samples x.")
        if hasattr(f, "named_parameters"):
            from widelimit.empirical.function import ModuleFunction
            from widelimit.empirical.matrices import outputs_of

            return outputs_of(ModuleFunction.of(f, None, None), "x", x, None)
        f = f(np.asarray(x) if isinstance(x, list) else x)
    values = real_array(name, f.detach().cpu() if hasattr(f, "detach") else f).astype(np.float64)
    return values.reshape(len(values), -1)
