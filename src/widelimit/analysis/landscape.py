"""A model and its loss as functions of one flat vector of parameters, in float64."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, real_array
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import budget, require
from widelimit._util.pytorch import Tensor, nn, torch
from widelimit.empirical.batches import Batch, ModuleInputs
from widelimit.empirical.function import ModuleFunction, differentiating, picked

Model: TypeAlias = nn.Module | Callable[[Tensor, Any], Tensor]
Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # of the outputs and the targets
OfTheta: TypeAlias = Callable[[Tensor], Tensor]


class Landscape:
    """`model` is a module, or a function of (θ, x) on tensors, which needs `theta`."""

    @differentiating()
    def __init__(self, model: Model, theta: ArrayLike | None) -> None:
        self._model, self._function = model, None
        if isinstance(model, nn.Module):
            function = ModuleFunction.of(model, None, None).with_parameters()
            state = {
                name: value.double() if value.is_floating_point() else value for name, value in function.state.items()
            }
            self._function = replace(function, state=state).runnable()
            self.theta = torch.cat([state[name].flatten() for name in function.names])
        elif not callable(model) or theta is None:
            raise WidelimitError("model must be a torch.nn.Module, or a function of (theta, x) with a given theta.")
        if theta is not None:
            given = _tensor("theta", theta).flatten()
            if self._function and len(given) != len(self.theta):
                raise WidelimitError(f"The module has {len(self.theta):,} trainable values, not {len(given):,}.")
            self.theta = given.to(self.theta) if self._function else given

    @differentiating()
    def function_at(self, x: ModuleInputs) -> OfTheta:
        """θ ↦ f_θ(x)."""
        if (function := self._function) is None:
            batch = Batch.of("x", x)
            return differentiating()(lambda theta: picked(self._model(theta, batch.inputs(slice(None), theta)), None))
        batch, like = function.checked("x", x), {name: function.state[name] for name in function.names}

        def outputs(theta: Tensor) -> Tensor:
            parts = theta.split([weight.numel() for weight in like.values()])
            # Copies, since the module may write to them. One that takes derivatives needs them under no_grad too.
            with function.one_run(), differentiating():
                weights = {name: part.view(like[name].shape).clone() for name, part in zip(like, parts, strict=True)}
                return function(weights, batch.inputs(slice(None), theta))

        return outputs

    @differentiating()
    def loss_on(self, x: ModuleInputs, y: ArrayLike, loss: Loss | None) -> OfTheta:
        if not (loss is None or callable(loss)):
            raise WidelimitError(f"loss must be a PyTorch function of (outputs, y), not {loss!r:.80}.")
        loss = copy.deepcopy(loss).double() if isinstance(loss, nn.Module) else loss  # it may hold class weights
        outputs, targets = self.function_at(x), _tensor("y", y, keep_integers=loss is not None).to(self.theta.device)

        def value(theta: Tensor) -> Tensor:
            f = outputs(theta)
            # (n, 1) against (n,) would broadcast to n × n without complaint.
            alike = f.numel() == targets.numel() and len(f) == len(targets)
            if loss is not None:
                return loss(f, targets.reshape(f.shape).to(f) if alike else targets)
            if not alike:
                raise WidelimitError(f"The outputs have shape {tuple(f.shape)}, and y has {tuple(targets.shape)}.")
            return (f - targets.reshape(f.shape)).square().mean()

        return value

    def surface(self, loss: OfTheta, first: Array, second: Array, directions: ArrayLike | None) -> Array:
        if directions is None and len(self.theta) != 2:
            raise WidelimitError(f"The model has {len(self.theta):,} parameters, not 2. Give two directions=.")
        axes = (torch.eye(2) if directions is None else _tensor("directions", directions)).to(self.theta)
        if axes.shape != (2, len(self.theta)):
            raise WidelimitError(f"directions must have shape {2, len(self.theta)}, not {tuple(axes.shape)}.")
        origin = self.theta * (directions is not None)
        with torch.no_grad():
            rows = [[loss(origin + a * axes[0] + b * axes[1]).item() for a in first.tolist()] for b in second.tolist()]
        return np.array(rows)

    @differentiating()
    def hessian(self, loss: OfTheta) -> Array:
        job = f"The Hessian of {len(self.theta):,} parameters"
        require(16 * len(self.theta) ** 2, budget(None), job, "Freeze some, or use a smaller model.")
        return torch.autograd.functional.hessian(loss, self.theta).cpu().numpy()


def _tensor(name: str, values: ArrayLike, *, keep_integers: bool = False) -> Tensor:
    array = real_array(name, values.detach().cpu() if isinstance(values, Tensor) else values)
    return torch.from_numpy(array.astype(np.int64 if keep_integers and array.dtype.kind in "iu" else np.float64))
