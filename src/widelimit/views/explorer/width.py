"""Page 3: really trained networks against their infinite-width limit."""

import time
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

import widelimit as wl
from widelimit._util.checks import Array
from widelimit.networks.layers import Layer
from widelimit.views import theme
from widelimit.views.explorer.page import Choice, Drawing, Page, Slider, Unfinished
from widelimit.views.figures.functions import plotted_grid, training
from widelimit.views.figures.grids import matrix

_NETWORKS = 5
_SHARE_OF_MAX_RATE = 1 / 8  # small enough that steps follow the flow, and that narrow networks seldom diverge
_KEPT_STEPS = (0, *(2**power for power in range(13)))
_DIVERGED = 1e3
_SAMPLES = 12
_SECONDS_PER_CALL = 0.4
_PARAMETRIZATIONS = {
    "ntk": "Weights and biases start as N(0, 1), and a layer of n inputs multiplies its weights by a factor ∝ 1/√n.",
    "standard": (
        "The same networks at the start, but that factor is part of the weights. So the gradients, and the kernel, "
        "grow with the width."
    ),
    "lecun": "No factor. Weights start as N(0, 1/n), and biases at 0.",
    "he": "No factor. Weights start as N(0, 2/n), and biases at 0.",
    "torch": "PyTorch’s default. No factor, and weights and biases start uniform within ±1/√n.",
}


class _Moment(NamedTuple):
    outputs: dict[int, Array]  # on the grid of the plot, by the seeds that have not diverged
    kernel: Array | None  # the first of those networks' empirical NTK


class _Ensemble:
    """Seeds 0, 1, … of one network under gradient descent on ½‖f(x) − y‖².

    Under "ntk" they take the limit's rate. The other parametrizations' kernels have another scale, at which that rate
    would diverge, so they take the same share of their own largest stable rate.
    """

    def __init__(self, net: Layer, parametrization: str) -> None:
        from widelimit._util.pytorch import torch

        x, y = wl.datasets.noisy_sine(_SAMPLES)
        self._modules = [wl.to_torch(net, 1, parametrization=parametrization, seed=seed) for seed in range(_NETWORKS)]
        self._x, self._y = (torch.tensor(values, dtype=torch.float32).reshape(-1, 1) for values in (x, y))
        self._grid = plotted_grid(x)
        self.limit_rate = self.rate = _SHARE_OF_MAX_RATE * wl.Dynamics(net, x, y).max_rate
        if parametrization != "ntk":
            self.rate = _SHARE_OF_MAX_RATE * min(wl.Dynamics.of_module(one, x, y).max_rate for one in self._modules)
        self._optimizer = torch.optim.SGD([w for one in self._modules for w in one.parameters()], self.rate)
        self.steps, self.moments = 0, {0: self._moment()}

    def train(self, steps: int, seconds: float) -> None:
        """Until `steps` are done in all, or the time is up. It keeps a moment at each of `_KEPT_STEPS`."""
        from widelimit._util.pytorch import torch

        deadline = time.monotonic() + seconds
        while self.steps < steps and time.monotonic() < deadline:
            self._optimizer.zero_grad()
            outputs = torch.cat([module(self._x) for module in self._modules], dim=1)
            ((outputs - self._y).square().sum() / 2).backward()
            self._optimizer.step()
            self.steps += 1
            if self.steps in _KEPT_STEPS:
                self.moments[self.steps] = self._moment()

    def _moment(self) -> _Moment:
        """Values rather than copies of the networks, which would take hundreds of megabytes."""
        outputs = [module(self._grid[:, None]).detach().numpy()[:, 0] for module in self._modules]
        alive = [seed for seed, values in enumerate(outputs) if np.abs(values).max() < _DIVERGED]
        kernel = wl.empirical_ntk(self._modules[alive[0]], self._x) if alive else None
        return _Moment({seed: outputs[seed] for seed in alive}, kernel)


_ensemble = lru_cache(maxsize=8)(_Ensemble)


def _distance(kernel: Array, reference: Array) -> str:
    return f"{np.linalg.norm(kernel - reference) / np.linalg.norm(reference):,.1%}"


def draw(width: int, steps: int, depth: int, activation: Layer, parametrization: str) -> Drawing | Unfinished:
    net = wl.mlp(depth, activation=activation, width=width, b_std=1.0)
    ensemble = _ensemble(net, parametrization)
    ensemble.train(steps, _SECONDS_PER_CALL)
    if ensemble.steps < steps:
        return Unfinished(f"Training {_NETWORKS} networks", ensemble.steps, steps)

    (x, y), (outputs, empirical) = wl.datasets.noisy_sine(_SAMPLES), ensemble.moments[steps]
    networks = [partial(np.interp, xp=plotted_grid(x), fp=values) for values in outputs.values()]
    dynamics = wl.Dynamics(net, x, y, rate=ensemble.limit_rate)
    functions = training(dynamics, x, y, steps, networks=networks)
    limit, findings = wl.Kernel(net, engine="reference")(x), []
    if outputs:
        band = dynamics.predict(plotted_grid(x)[:, None], steps)
        inside = np.mean([np.abs(values - band.mean) <= 2 * band.std for values in outputs.values()])
        findings.append(f"{inside:.0%} of the points on the networks’ curves lie inside the band.")
    if len(outputs) < _NETWORKS:
        findings.append(f"{_NETWORKS - len(outputs)} of the {_NETWORKS} networks diverged, and are not drawn.")
    limits = None
    if empirical is None:
        finite = theme.figure([])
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
        f"Here {_NETWORKS} networks are really trained, by t steps of gradient descent at rate η on ½‖f(X) − y‖². "
        "The mean and the band come from the infinite network's kernels alone, with no training. As the width grows, "
        "the empirical NTK approaches its limit Θ and stops moving, and the networks become draws from the band. Only "
        "the parametrization “ntk” converges to that limit. The terms are explained under the plots."
    ),
    formulas=[
        r"\bar f_t(z) = \Theta(z, X)\, \Theta^{-1} (I - e^{-\eta t \Theta})\, y",
        r"\hat\Theta(x, z) = \langle \nabla_\theta f(x), \nabla_\theta f(z) \rangle",
    ],
    controls=[
        Slider("width", "width", [2**power for power in range(2, 11)], 256),
        Slider("steps", "time t", _KEPT_STEPS, 512),
        Choice("depth", "hidden layers", {"1": 1, "2": 2, "3": 3}),
        Choice("activation", "activation", {"erf": wl.Erf(), "ReLU": wl.Relu(), "GELU": wl.Gelu(), "sin": wl.Sin()}),
        Choice("parametrization", "parametrization", {name: name for name in _PARAMETRIZATIONS}),
    ],
    headings=["Trained networks, and the prediction", "The empirical NTK of one of them, at time t", "Its limit Θ"],
    draw=draw,
    terms={
        "Inside the band": (
            "The band is the mean ± 2 standard deviations of infinitely wide networks, over their random starts. On "
            f"average it holds 95% of the points on their curves. The share of just {_NETWORKS} networks can be well "
            "above or below that, since a curve that leaves the band stays out for a stretch. Narrow networks stray "
            "more, above all where training has made the band thin."
        ),
        "Parametrization": "How the weights start, and where their scale is kept. It changes what a step does.",
        **{f"“{name}”": meaning for name, meaning in _PARAMETRIZATIONS.items()},
    },
    needs_torch=True,
)
