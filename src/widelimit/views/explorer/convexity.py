"""Page 2: one tanh neuron, whose loss is convex in the function and not in the parameters."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

import widelimit as wl
from widelimit._util.checks import Array
from widelimit.views import theme
from widelimit.views.explorer.page import Drawing, Page, Slider
from widelimit.views.figures.functions import curves
from widelimit.views.figures.grids import loss_surface

if TYPE_CHECKING:
    from torch import Tensor

_RATE, _STEPS = 0.1, 100  # a larger rate diverges from the corners
_GRID = np.linspace(-2.2, 2.2, 37)
_MINIMA = np.array([[0.8, 0.9], [-0.8, -0.9]])  # the function that the data come from
_POSITIONS = [step / 20 for step in range(-40, 41)]


def _neuron(theta: "Tensor", x: "Tensor") -> "Tensor":
    return theta[1] * (theta[0] * x).tanh()


@cache
def _landscape() -> tuple[Array, Array]:
    """The loss on the grid, and its Hessian at the origin."""
    data, space = wl.datasets.tanh_neuron(), wl.function_space
    return space.loss_surface(_neuron, *data, _GRID, _GRID), space.hessian(_neuron, *data, [0, 0])


def _descent(start: tuple[float, float], x: Array, y: Array) -> Array:
    from widelimit._util.pytorch import torch

    inputs, targets, path = torch.tensor(x[:, 0]), torch.tensor(y), [torch.tensor(start, dtype=torch.float64)]
    for _ in range(_STEPS):
        theta = path[-1].detach().requires_grad_()
        (gradient,) = torch.autograd.grad(torch.nn.functional.mse_loss(_neuron(theta, inputs), targets), theta)
        path.append(path[-1].add(gradient, alpha=-_RATE))
    return torch.stack(path).numpy()


def draw(theta1: float, theta2: float) -> Drawing:
    (x, y), (losses, hessian) = wl.datasets.tanh_neuron(), _landscape()
    path = _descent((theta1, theta2), x, y)
    now, later = (wl.function_space.realization(_neuron, theta) for theta in path[[0, -1]])
    functions = curves({"the network at θ": now, f"after {_STEPS} steps": later}, x, y)
    functions.layout.yaxis.range = (-2.1, 2.1)
    surface = loss_surface(losses, _GRID, _GRID, path=path, saddle=(0, 0), hessian=hessian)
    star = {"color": theme.INK, "symbol": "star-open", "size": 11}
    surface.add_trace(theme.points("minima", _MINIMA[:, 0], _MINIMA[:, 1], star))
    before, after = (wl.function_space.seminorm(function(x)[:, 0] - y) ** 2 for function in (now, later))
    finding = (
        f"The loss at θ is {before:.3g}. After {_STEPS} steps of gradient descent at rate {_RATE} it is {after:.3g}, "
        f"at θ = ({path[-1, 0]:.2f}, {path[-1, 1]:.2f}). At the saddle, H = {hessian[0, 1]:.3g}."
    )
    return Drawing([functions, surface], finding.replace("-", "−"))


PAGE = Page(
    path="convexity",
    tab="Convexity",
    title="Convex in functions, not in parameters",
    text=(
        "One neuron learns five points of 0.9 tanh 0.8x. The mean squared error is a convex bowl over functions f, but "
        "not over the parameters θ. Since θ and −θ are the same function there are two minima, and halfway between "
        "them lies a saddle: its Hessian has one positive and one negative eigenvalue."
    ),
    formulas=[
        r"f_\theta(x) = \theta_2 \tanh(\theta_1 x)",
        r"L = \tfrac1N \sum\nolimits_i (f(x_i) - y_i)^2",
        r"\nabla^2 L(0) = \begin{bmatrix} 0 & H \\ H & 0 \end{bmatrix}",
        r"H = -\tfrac2N \sum\nolimits_i x_i y_i",
    ],
    # From this start the path runs down to the saddle, and turns there towards a minimum.
    controls=[Slider("theta1", "θ₁", _POSITIONS, -1), Slider("theta2", "θ₂", _POSITIONS, 1.5)],
    headings=["The function", "The loss over the parameters"],
    draw=draw,
    needs_torch=True,
)
