"""The derivatives of some outputs of some samples, each weight in the cheaper of two forms, and their products."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from widelimit._util.checks import spans
from widelimit.empirical.arithmetic import keep_freed_memory, partial_row_products, row_products, write_products, zeros
from widelimit.empirical.batches import Batch
from widelimit.empirical.function import ModuleFunction, going_backward
from widelimit.empirical.replay import replayed
from widelimit.empirical.survey import Survey, Use
from widelimit.empirical.working_copy import Args, Kwargs, TorchCall

_LEAST_SIGNALS_FOR_PATCHES = 96  # at a position; fewer do not repay copying its patch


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


Writer: TypeAlias = Callable[[slice, Jacobians], None]  # it may be called from two threads at once


@dataclass(frozen=True)
class Differentiator:
    function: ModuleFunction
    survey: Survey
    factored: tuple[str, ...]
    vectorized: bool

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.function.like.dtype, torch.float32)

    @cached_property
    def probed(self) -> tuple[str, ...]:
        """The weights whose factors a pass finds. A convolution's may be the quickest way to its plain form too."""
        survey = self.survey
        return self.factored + tuple(
            name
            for name, (kind, _, channels) in survey.forms.items()
            if name in survey.used - survey.irregular - {*self.factored}
            and kind == "convolution"
            and survey.outputs * channels >= _LEAST_SIGNALS_FOR_PATCHES
        )

    def _weights_besides(self, others: tuple[str, ...]) -> dict[str, Tensor]:
        names = (name for name in self.function.names if name in self.survey.used and name not in others)
        return {name: self.function.state[name] for name in names}

    def _shapes(self, outputs: int, factored: tuple[str, ...]) -> Iterator[dict[str, tuple[int, ...]]]:
        forms, positions = self.survey.forms, self.survey.positions
        yield {name: (outputs, weight.numel()) for name, weight in self._weights_besides(factored).items()}
        yield {name: (positions[name], forms[name][1]) for name in factored}
        yield {name: (positions[name], outputs, forms[name][2]) for name in factored}

    def _bytes(self, outputs: int, factored: tuple[str, ...]) -> int:
        values = sum(math.prod(shape) for part in self._shapes(outputs, factored) for shape in part.values())
        return self.dtype.itemsize * max(values, 1)

    def kept_bytes(self, outputs: int) -> int:
        """For each sample."""
        return self._bytes(outputs, self.factored)

    def working_bytes(self, outputs: int) -> int:
        """For each sample of a pass."""
        found = 2 * self._bytes(outputs, self.probed) + self.kept_bytes(outputs)
        return 2 * self.survey.forward_bytes + 6 * outputs * self.survey.largest_bytes + found

    def block(self, batch: Batch, rows: slice, outputs: slice, per_pass: int, *, in_pairs: bool) -> Jacobians:
        like, count = self.function.like, rows.stop - rows.start
        # Zeros, since a sample may use a weight at fewer positions than another does.
        block = Jacobians(
            *(
                {name: zeros((count, *shape), self.dtype, like.device) for name, shape in part.items()}
                for part in self._shapes(outputs.stop - outputs.start, self.factored)
            )
        )
        for name in self.factored:
            if self.survey.forms[name][0] == "embedding":
                block.inputs[name] = block.inputs[name].long()
        self.each_pass(batch, rows, outputs, per_pass, in_pairs, lambda at, found: self._write(found, block.of(at)))
        return block

    def each_pass(
        self, batch: Batch, rows: slice, outputs: slice, per_pass: int, in_pairs: bool, write: Writer
    ) -> None:
        """`write` gets the places among `rows` and their derivatives, with every probed weight's as factors."""
        like, count = self.function.like, rows.stop - rows.start

        def inputs_at(at: slice) -> list[Tensor]:
            return batch.tensors(slice(rows.start + at.start, rows.start + at.stop), like)

        keep_freed_memory()
        run, passes = partial(self._alone, batch, outputs), list(spans(count, per_pass if self.vectorized else 1))
        if self.vectorized:
            run = partial(self._together, batch, outputs, self._probes(batch, rows.start))
            passes = replayed(run, inputs_at, write, passes, in_pairs=in_pairs and like.is_cpu)
        for at in passes:
            write(at, run(inputs_at(at)))

    def _write(self, found: Jacobians, block: Jacobians) -> None:
        for name in found.signals.keys() - self.factored:
            signals, inputs = found.signals.pop(name).permute(0, 2, 3, 1).flatten(1, 2), found.inputs.pop(name)
            target = block.plain[name].view(*signals.shape[:2], -1)
            write_products(signals.to(self.dtype).contiguous(), inputs.to(self.dtype), target)
        for targets, sources in zip(block, found, strict=True):
            for name, values in sources.items():
                targets[name][:, : values.shape[1]] = values

    def _alone(self, batch: Batch, outputs: slice, tensors: list[Tensor]) -> Jacobians:
        """One sample through plain autograd, which runs any module."""
        weights = {
            name: weight.detach().requires_grad_() for name, weight in self._weights_besides(self.probed).items()
        }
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

    def _probes(self, batch: Batch, row: int) -> list[Tensor]:
        """jacrev needs them beforehand."""
        x = batch.inputs([row], self.function.like)
        with self.function.one_run(), _Prober(self) as trial:
            self.function({}, x)
        return trial.probes

    def _together(self, batch: Batch, outputs: slice, probes: list[Tensor], tensors: list[Tensor]) -> Jacobians:
        """Every sample as a batch of one, and every output, in one vectorized pass."""
        prober = _Prober(self)

        def forward(
            weights: dict[str, Tensor], probes: list[Tensor], sample: list[Tensor]
        ) -> tuple[Tensor, list[Tensor]]:
            prober.probes += probes
            with prober:
                return self.function(weights, batch.filled(sample)).flatten()[outputs], prober.inputs

        def differentiate(sample: list[Tensor]) -> Jacobians:
            backward = torch.func.jacrev(forward, argnums=(0, 1), has_aux=True)
            gradients, prober.inputs = backward(self._weights_besides(self.probed), probes, sample)
            return prober.jacobians(*gradients)

        try:
            with self.function.one_run(transformed=True), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # PyTorch's note to its developers
                return torch.func.vmap(differentiate)([part[:, None] for part in tensors])
        except Exception as error:
            raise NotVectorizableError from error


class _Prober(TorchFunctionMode):
    """Keeps the input of each use of a probed weight, and adds zeros to its result. Their gradient is the signal."""

    def __init__(self, owner: Differentiator, *, requires_grad: bool = False) -> None:
        super().__init__()
        self._names = {id(owner.function.state[name]): name for name in owner.probed}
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
            *({name: _joined([pair[side] for pair in pairs]) for name, pairs in factors.items()} for side in (0, 1)),
        )


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _all_products(a: Tensor, b: Tensor) -> Tensor:
    """Over the last axis. The result has the other axes of `a`, and then those of `b`."""
    return row_products(a.flatten(0, -2), b.flatten(0, -2)).view(*a.shape[:-1], *b.shape[:-1])


def contracted(first: Jacobians, second: Jacobians, total: Tensor) -> None:
    """Add to `total`, which is (n1, n2) for the trace over outputs, or else (n1, n2, o1, o2)."""
    full = total.ndim == 4
    for name, left in first.plain.items():
        sides = (part.flatten(0, 1) if full else part.flatten(1) for part in (left, second.plain[name]))
        for product in map(Tensor.cpu, partial_row_products(*sides)):
            total += product.view(len(left), left.shape[1], total.shape[1], -1).transpose(1, 2) if full else product
    for name, signals in first.signals.items():
        a, b = first.inputs[name], second.inputs[name]
        overlaps = _all_products(a, b) if a.is_floating_point() else (a[..., None] == b[..., 0]) & (a[..., None] >= 0)
        if full:
            products = _all_products(signals, second.signals[name])
            total += products.mul_(overlaps[:, :, None, :, :, None]).sum((1, 4)).transpose(1, 2).cpu()
        else:
            products = _all_products(signals.flatten(2), second.signals[name].flatten(2))
            total += products.mul_(overlaps).sum((1, 3)).cpu()
