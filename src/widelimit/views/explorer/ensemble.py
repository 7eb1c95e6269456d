"""Finite networks that are really trained, a little at a time."""

import time
from typing import Any, NamedTuple

import numpy as np

import widelimit as wl
from widelimit._util.checks import Array
from widelimit.views.figures.functions import plotted_grid

NETWORKS = 5
SHARE_OF_MAX_RATE = 1 / 8  # small enough that steps follow the flow, and that narrow networks seldom diverge
KEPT_STEPS = (0, *(2**power for power in range(13)))
_DIVERGED = 1e3


class Moment(NamedTuple):
    outputs: dict[int, Array]  # on the grid of the plot, by the seeds that have not diverged
    kernel: Array | None  # the first of those networks' empirical NTK


class Ensemble:
    """Seeds 0, 1, … of one network under gradient descent on ½‖f(x) − y‖².

    Under "ntk" they take the limit's rate. The other parametrizations' kernels have another scale, at which that rate
    would diverge, so they take the same share of their own largest stable rate.
    """

    def __init__(self, net: Any, parametrization: str, x: Array, y: Array) -> None:
        import torch

        self._modules = [wl.to_torch(net, 1, parametrization=parametrization, seed=seed) for seed in range(NETWORKS)]
        self._x, self._y = (torch.tensor(values, dtype=torch.float32).reshape(-1, 1) for values in (x, y))
        self._grid = plotted_grid(x)
        self.limit_rate = self.rate = SHARE_OF_MAX_RATE * wl.Dynamics(net, x, y).max_rate
        if parametrization != "ntk":
            self.rate = SHARE_OF_MAX_RATE * min(wl.Dynamics.of_module(one, x, y).max_rate for one in self._modules)
        self._optimizer = torch.optim.SGD([w for one in self._modules for w in one.parameters()], self.rate)
        self.steps, self.moments = 0, {0: self._moment()}

    def train(self, steps: int, seconds: float) -> None:
        """Until `steps` are done in all, or the time is up. It keeps a moment at each of `KEPT_STEPS`."""
        import torch

        deadline = time.monotonic() + seconds
        while self.steps < steps and time.monotonic() < deadline:
            self._optimizer.zero_grad()
            outputs = torch.cat([module(self._x) for module in self._modules], dim=1)
            ((outputs - self._y).square().sum() / 2).backward()
            self._optimizer.step()
            self.steps += 1
            if self.steps in KEPT_STEPS:
                self.moments[self.steps] = self._moment()

    def _moment(self) -> Moment:
        """Values rather than copies of the networks, which would take hundreds of megabytes."""
        outputs = [module(self._grid[:, None]).detach().numpy()[:, 0] for module in self._modules]
        alive = [seed for seed, values in enumerate(outputs) if np.abs(values).max() < _DIVERGED]
        kernel = wl.empirical_ntk(self._modules[alive[0]], self._x) if alive else None
        return Moment({seed: outputs[seed] for seed in alive}, kernel)
