"""The derivatives of some outputs of some samples, each weight in the cheaper of two forms, and their products."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from widelimit._util.checks import spans
from widelimit.empirical.batches import Batch
from widelimit.empirical.function import ModuleFunction, going_backward
from widelimit.empirical.survey import Survey, Use
from widelimit.empirical.working_copy import Args, Kwargs, TorchCall

_LONGEST_SUM = 1 << 16  # longer ones are added up in float64


class NotVectorizableError(Exception):
    """torch.func cannot run the module, for example because it branches on its data."""


class Jacobians(NamedTuple):
    """By weight. Samples come first in every tensor."""

    plain: dict[str, Tensor]  # (samples, outputs, size)
    inputs: dict[str, Tensor]  # of a factored weight: (samples, positions, width)
    signals: dict[str, Tensor]  # (samples, positions, outputs, width)

    def of(self, rows: slice | None) -> "Jacobians":
        """None gives one sample's the axis of samples."""
        return Jacobians(*({name: values[rows] for name, values in part.items()} for part in self))


@dataclass(frozen=True)
class Differentiator:
    function: ModuleFunction
    survey: Survey
    factored: tuple[str, ...]
    vectorized: bool

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.function.like.dtype, torch.float32)

    def _plain_weights(self) -> dict[str, Tensor]:
        names = (name for name in self.function.names if name in self.survey.used and name not in self.factored)
        return {name: self.function.state[name] for name in names}

    def _shapes(self, outputs: int) -> Iterator[dict[str, tuple[int, ...]]]:
        forms, positions = self.survey.forms, self.survey.positions
        yield {name: (outputs, weight.numel()) for name, weight in self._plain_weights().items()}
        yield {name: (positions[name], forms[name][1]) for name in self.factored}
        yield {name: (positions[name], outputs, forms[name][2]) for name in self.factored}

    def kept_bytes(self, outputs: int) -> int:
        """For each sample."""
        values = sum(torch.Size(shape).numel() for part in self._shapes(outputs) for shape in part.values())
        return self.dtype.itemsize * max(values, 1)

    def working_bytes(self, outputs: int) -> int:
        """For each sample of a pass."""
        return 2 * self.survey.forward_bytes + 6 * outputs * self.survey.largest_bytes + 3 * self.kept_bytes(outputs)

    def block(self, batch: Batch, rows: slice, outputs: slice, per_pass: int) -> Jacobians:
        like, count = self.function.like, rows.stop - rows.start
        shapes = self._shapes(outputs.stop - outputs.start)
        # Zeros, since a sample may use a weight at fewer positions than another does.
        block = Jacobians(
            *(
                {name: like.new_zeros(count, *shape, dtype=self.dtype) for name, shape in part.items()}
                for part in shapes
            )
        )
        for name in self.factored:
            if self.survey.forms[name][0] == "embedding":
                block.inputs[name] = block.inputs[name].long()
        for at in spans(count, per_pass if self.vectorized else 1):
            tensors = batch.tensors(slice(rows.start + at.start, rows.start + at.stop), like)
            found = (self._together if self.vectorized else self._alone)(batch, tensors, outputs)
            for target, source in zip(block, found, strict=True):
                for name, values in source.items():
                    target[name][at, : values.shape[1]] = values
            del found
        return block

    def _alone(self, batch: Batch, tensors: list[Tensor], outputs: slice) -> Jacobians:
        """One sample through plain autograd, which runs any module."""
        weights = {name: weight.detach().requires_grad_() for name, weight in self._plain_weights().items()}
        with self.function.one_run(), _Prober(self, requires_grad=True) as prober:
            values = self.function(weights, batch.filled(tensors)).flatten()
        leaves = [*weights.values(), *prober.probes]
        gradients = [leaf.new_zeros(outputs.stop - outputs.start, *leaf.shape) for leaf in leaves]
        for at, value in enumerate(values[outputs] if values.requires_grad else ()):
            with going_backward():
                found = torch.autograd.grad(value, leaves, retain_graph=True, allow_unused=True)
            for gradient, part in zip(gradients, found, strict=True):
                gradient[at] = 0 if part is None else part.to_dense()
        return prober.jacobians(dict(zip(weights, gradients, strict=False)), gradients[len(weights) :]).of(None)

    def _together(self, batch: Batch, tensors: list[Tensor], outputs: slice) -> Jacobians:
        """Every sample as a batch of one, and every output, in one vectorized pass."""
        first = batch.filled(part[:1].clone() for part in tensors)
        with self.function.one_run(), _Prober(self) as trial:  # jacrev needs the probes beforehand
            self.function({}, first)
        prober = _Prober(self)

        def forward(
            weights: dict[str, Tensor], probes: list[Tensor], sample: list[Tensor]
        ) -> tuple[Tensor, list[Tensor]]:
            prober.probes += probes
            with prober:
                return self.function(weights, batch.filled(sample)).flatten()[outputs], prober.inputs

        def differentiate(sample: list[Tensor]) -> Jacobians:
            backward = torch.func.jacrev(forward, argnums=(0, 1), has_aux=True)
            gradients, prober.inputs = backward(self._plain_weights(), trial.probes, sample)
            return prober.jacobians(*gradients)

        try:
            with self.function.one_run(transformed=True), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # PyTorch's note to its developers
                return torch.func.vmap(differentiate)([part[:, None] for part in tensors])
        except Exception as error:
            raise NotVectorizableError from error


class _Prober(TorchFunctionMode):
    """Keeps the input of each use of a factored weight, and adds zeros to its result. Their gradient is the signal."""

    def __init__(self, owner: Differentiator, *, requires_grad: bool = False) -> None:
        super().__init__()
        self._names = {id(owner.function.state[name]): name for name in owner.factored}
        self._requires_grad = requires_grad
        self._uses: list[tuple[str, Use]] = []
        self.inputs: list[Tensor] = []
        self.probes: list[Tensor] = []  # the zeros, which it makes unless they are here already

    def __torch_function__(
        self, func: TorchCall, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        result, use = func(*args, **(kwargs or {})), Use.of(func, args, kwargs or {})
        if use is None or id(use.weight) not in self._names:
            return result
        self._uses.append((self._names[id(use.weight)], Use(use.kind, {"weight": use.weight})))
        self.inputs.append(use.inputs())
        if len(self.probes) < len(self.inputs):
            self.probes.append(torch.zeros_like(result, requires_grad=self._requires_grad))
        return result + self.probes[len(self.inputs) - 1]

    def jacobians(self, by_weights: dict[str, Tensor], by_probes: list[Tensor]) -> Jacobians:
        """One sample's. A shared weight's uses count as further positions."""
        factors: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for (name, use), inputs, gradients in zip(self._uses, self.inputs, by_probes, strict=True):
            factors.setdefault(name, []).append((inputs, use.signals(gradients)))
        return Jacobians(
            {name: values.reshape(len(values), -1) for name, values in by_weights.items()},
            *({name: torch.cat([pair[side] for pair in pairs]) for name, pairs in factors.items()} for side in (0, 1)),
        )


def contracted(first: Jacobians, second: Jacobians, total: Tensor) -> None:
    """Add to `total`, which is (n1, n2) for the trace over outputs, or else (n1, n2, o1, o2)."""
    full = total.ndim == 4
    for name, left in first.plain.items():
        sides = (part.flatten(0, 1) if full else part.flatten(1) for part in (left, second.plain[name]))
        for a, b in zip(*(side.split(_LONGEST_SUM, 1) for side in sides), strict=True):
            product = (a @ b.T).cpu()
            total += product.view(len(left), left.shape[1], total.shape[1], -1).transpose(1, 2) if full else product
    for name, signals in first.signals.items():
        a, b = first.inputs[name], second.inputs[name]
        if a.is_floating_point():
            overlaps = torch.einsum("mti,nui->mtnu", a, b)
        else:
            overlaps = (a[..., None] == b[..., 0]) & (a[..., None] >= 0)
        if full:
            products = torch.einsum("mtak,nubk->mtanub", signals, second.signals[name])
            total += products.mul_(overlaps[:, :, None, :, :, None]).sum((1, 4)).transpose(1, 2).cpu()
        else:
            products = torch.einsum("mtk,nuk->mtnu", signals.flatten(2), second.signals[name].flatten(2))
            total += products.mul_(overlaps).sum((1, 3)).cpu()
