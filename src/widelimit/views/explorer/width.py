"""Page 3: really trained networks against their infinite-width limit."""

from functools import lru_cache, partial
from typing import Any

import numpy as np

import widelimit as wl
from widelimit._util.checks import Array
from widelimit.views import theme
from widelimit.views.explorer.ensemble import KEPT_STEPS, NETWORKS, Ensemble
from widelimit.views.explorer.page import Choice, Drawing, Page, Slider, Unfinished
from widelimit.views.figures.functions import plotted_grid, training
from widelimit.views.figures.grids import matrix

_SAMPLES = 12
_SECONDS_PER_CALL = 0.4


@lru_cache(maxsize=8)
def _ensemble(net: Any, parametrization: str) -> Ensemble:
    return Ensemble(net, parametrization, *wl.datasets.noisy_sine(_SAMPLES))


def _distance(kernel: Array, reference: Array) -> str:
    return f"{np.linalg.norm(kernel - reference) / np.linalg.norm(reference):,.1%}"


def draw(width: int, steps: int, depth: int, activation: Any, parametrization: str) -> Drawing | Unfinished:
    net = wl.mlp(depth, activation=activation, width=width, b_std=1.0)
    ensemble = _ensemble(net, parametrization)
    ensemble.train(steps, _SECONDS_PER_CALL)
    if ensemble.steps < steps:
        return Unfinished(f"Training {NETWORKS} networks", ensemble.steps, steps)

    (x, y), (outputs, empirical) = wl.datasets.noisy_sine(_SAMPLES), ensemble.moments[steps]
    networks = [partial(np.interp, xp=plotted_grid(x), fp=values) for values in outputs.values()]
    functions = training(wl.Dynamics(net, x, y, rate=ensemble.limit_rate), x, y, steps, networks=networks)
    limit, findings = wl.Kernel(net, engine="reference")(x), []
    if len(outputs) < NETWORKS:
        findings.append(f"{NETWORKS - len(outputs)} of the {NETWORKS} networks diverged, and are not drawn.")
    limits = None
    if empirical is None:
        finite = theme.figure([], theme.HIDDEN, theme.HIDDEN)
    else:
        if parametrization == "ntk":
            limits = (min(limit.min(), empirical.min()), max(limit.max(), empirical.max()))
        finite = matrix(empirical, entries="Θ̂(xᵢ, xⱼ)", limits=limits)
        findings.append(f"The empirical NTK is {_distance(empirical, limit)} from the limit, in Frobenius norm.")
        if 0 in outputs and (start := ensemble.moments[0].kernel) is not None:
            findings.append(f"Training has moved it by {_distance(empirical, start)}.")
    findings.append(f"The learning rate η is {ensemble.rate:.3g}.")
    if parametrization != "ntk":
        findings.append(
            f"Under “{parametrization}” the kernel does not converge to this limit, so the band, which has the rate "
            f"{ensemble.limit_rate:.3g}, is no prediction of these networks. The two colour scales differ."
        )
    return Drawing([functions, finite, matrix(limit, entries="Θ(xᵢ, xⱼ)", limits=limits)], " ".join(findings))


PAGE = Page(
    path="width",
    tab="Finite and infinite",
    title="Finite against infinite",
    text=(
        f"Here {NETWORKS} networks are really trained, by t steps of gradient descent at rate η on ½‖f(X) − y‖². "
        "The mean and "
        "the band come from the infinite network's kernels alone, with no training. As the width grows, the empirical "
        "NTK approaches its limit Θ and stops moving, and the networks become draws from the band. Only the "
        "parametrization “ntk” converges to that limit."
    ),
    formulas=[
        r"\bar f_t(z) = \Theta(z, X)\, \Theta^{-1} (I - e^{-\eta t \Theta})\, y",
        r"\hat\Theta(x, z) = \langle \nabla_\theta f(x), \nabla_\theta f(z) \rangle",
    ],
    controls=[
        Slider("width", "width", [2**power for power in range(2, 11)], 256),
        Slider("steps", "time t", KEPT_STEPS, 512),
        Choice("depth", "hidden layers", {"1": 1, "2": 2, "3": 3}),
        Choice("activation", "activation", {"erf": wl.Erf(), "ReLU": wl.Relu(), "GELU": wl.Gelu(), "sin": wl.Sin()}),
        Choice(
            "parametrization", "parametrization", {name: name for name in ("ntk", "standard", "lecun", "he", "torch")}
        ),
    ],
    headings=["Trained networks, and the prediction", "The empirical NTK of one of them, at time t", "Its limit Θ"],
    draw=draw,
    needs_torch=True,
)
