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

    Args:
        f: A callable on the samples, or its values there, of shape (N,) or (N, c).
        g: The same.
        x: The N samples. Only a callable needs them.

    Returns:
        The inner product.

    Examples:
        >>> import numpy as np, widelimit as wl
        >>> wl.function_space.inner_product(np.square, [1.0, -1.0], x=[1.0, 3.0])  # (1 − 9) / 2
        -4.0
    """
    first, second = _values("f", f, x), _values("g", g, x)
    if first.shape != second.shape:
        raise WidelimitError(f"f has {first.shape} samples and outputs, and g has {second.shape}. They must agree.")
    return float(np.vdot(first, second) / len(first))


def seminorm(f: Function, x: "ModuleInputs | None" = None) -> float:
    """√⟨f, f⟩. It is 0 for every function that vanishes on the samples, whatever it does between them.

    Args:
        f: A callable on the samples, or its values there, of shape (N,) or (N, c).
        x: The N samples. Only a callable needs them.

    Returns:
        The seminorm.

    Examples:
        >>> import widelimit as wl
        >>> wl.function_space.seminorm([1.0, 7.0])  # √((1 + 49) / 2)
        5.0
        >>> wl.function_space.seminorm(lambda x: x**2 - 1, x=[-1.0, 1.0])
        0.0
    """
    values = _values("f", f, x)
    return math.sqrt(inner_product(values, values))


def kernel_gradient(kernel: KernelLike, x: ArrayLike, cost_gradient: ArrayLike) -> Callable[[ArrayLike], Array]:
    """The function z ↦ Σᵢ k(z, xᵢ) ∂C/∂f(xᵢ). With the NTK, gradient flow moves f along its negative.

    Args:
        kernel: Any kernel, or a function of (x1, x2).
        x: The n samples on which the cost C depends.
        cost_gradient: Of shape (n,) or (n, c). For C = ½‖f(x) − y‖² it is f(x) − y.

    Returns:
        A function from m samples to an array of shape (m,) or (m, c).

    Examples:
        >>> import widelimit as wl
        >>> gradient = wl.function_space.kernel_gradient(wl.Rbf(1.0), [[0.0]], [2.0])
        >>> gradient([[0.0], [1.0]]).round(4)  # 2 e^(−z²/2)
        array([2.    , 1.2131])
    """
    weights, count = real_array("cost_gradient", cost_gradient).astype(np.float64), gram(kernel, x).shape[0]
    if weights.ndim > 2 or len(weights) != count:
        raise WidelimitError(f"cost_gradient must have a row for each of {count:,} samples, not shape {weights.shape}.")
    return lambda z: gram(kernel, z, x) @ weights


def realization(model: "Model", theta: ArrayLike | None = None) -> Callable[["ModuleInputs"], Array]:
    """The function that a model computes with the parameters θ.

    Args:
        model: A PyTorch module, or a function of (θ, x) on tensors.
        theta: θ, as one flat vector. The default is a module's own trainable parameters.

    Returns:
        A function from samples to the model's float64 values.

    Examples:
        >>> import widelimit as wl
        >>> line = wl.function_space.realization(lambda theta, x: theta[0] * x + theta[1], [2.0, 1.0])
        >>> line([0.0, 3.0])
        array([1., 7.])
    """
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
    """The loss over a plane of parameters.

    Args:
        model: A PyTorch module, or a function of (θ, x) on tensors.
        x: The samples.
        y: Their targets.
        first: The values of the first parameter, or the distances along the first direction.
        second: Those of the second.
        theta: The flat vector from which `directions` start. The default is a module's own trainable parameters.
        directions: Of shape (2, parameters). A model with more than two parameters needs them, and is then taken at
            `theta + first[j] * directions[0] + second[i] * directions[1]`.
        loss: A PyTorch function of (outputs, y). The default is the mean squared error.

    Returns:
        An array with the loss at `(first[j], second[i])` in the place `[i, j]`, as contour plots expect.

    Examples:
        >>> import widelimit as wl
        >>> def product(theta, x):
        ...     return theta[0] * theta[1] * x
        >>> wl.function_space.loss_surface(product, [1.0], [2.0], [0, 1, 2], [1, 2])  # (θ₁ θ₂ − 2)²
        array([[4., 1., 0.],
               [4., 0., 4.]])
    """
    from widelimit.analysis.landscape import Landscape

    plain = theta is None and directions is None and not hasattr(model, "named_parameters")
    landscape = Landscape(model, (0, 0) if plain else theta)
    across, up = real_array("first", first).ravel(), real_array("second", second).ravel()
    return landscape.surface(landscape.loss_on(x, y, loss), across, up, directions)


def hessian(
    model: "Model", x: "ModuleInputs", y: ArrayLike, theta: ArrayLike | None = None, *, loss: "Loss | None" = None
) -> Array:
    """The second derivatives of the loss by the parameters.

    Args:
        model: A PyTorch module, or a function of (θ, x) on tensors.
        x: The samples.
        y: Their targets.
        theta: The flat vector at which to take them. The default is a module's own trainable parameters.
        loss: A PyTorch function of (outputs, y). The default is the mean squared error.

    Returns:
        An array of shape (parameters, parameters).

    Examples:
        >>> import widelimit as wl
        >>> def product(theta, x):
        ...     return theta[0] * theta[1] * x
        >>> wl.function_space.hessian(product, [1.0], [2.0], [1.0, 2.0])  # of (θ₁ θ₂ − 2)²
        array([[8., 4.],
               [4., 2.]])
    """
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
