"""Reading sums, products and concatenations."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from widelimit._util.errors import ArchitectureError
from widelimit.empirical.reading.calls import Call, Reader
from widelimit.empirical.reading.flows import Flow, joined
from widelimit.empirical.reading.pointwise import bent, size_of
from widelimit.empirical.reading.shapes import part
from widelimit.empirical.reading.values import Value
from widelimit.empirical.reading.weights import added
from widelimit.networks.containers import Concat, Container, Product, Sum
from widelimit.networks.powers import Monomial
from widelimit.networks.smooth import Sigmoid, Silu

Operand = Value | Tensor | float


def _scaled(call: Call, x: Value, factor: Tensor | float) -> Value:
    factor = torch.as_tensor(factor, dtype=torch.float64)
    if call.result.shape != x.places.shape:
        call.refuse("broadcasts the values to another shape, which no layer does.")
    if factor.requires_grad:
        call.change("multiplies by a trained gain, which no layer has", "that is a constant")
    return x.on(x.flow.scaled(size_of(call, factor)))


def _aligned(call: Call, values: Sequence[Value]) -> list[Value]:
    if len({one.spatial for one in values}) > 1:
        values = [one.flattened() if math.prod(one.spatial) == 1 or one.places.ndim == 2 else one for one in values]
    if len({one.spatial for one in values}) > 1:
        call.refuse("joins values whose positions differ, such as an image and a vector, which no layer does.")
    return list(values)


def _independent(call: Call, how: type[Container], first: Value, second: Value) -> Value:
    first, second = _aligned(call, [first, second])
    if first.channels != second.channels or not torch.equal(first.sites, second.sites):
        call.refuse("broadcasts a branch, or pairs different samples or positions, which no layer does.")
    flows: list[Flow] = [first.flow, second.flow]
    if not first.flow.rows & second.flow.rows:
        with suppress(ArchitectureError):
            return first.on(joined(how, flows))
    call.change(
        "joins branches that are correlated, since all but one must end in fresh weights",
        "one of them gets a fresh 1×1 convolution or Dense",
    )
    shorter, longer = sorted(flows, key=lambda flow: len(flow.chain))
    with suppress(ArchitectureError):
        return first.on(joined(how, [shorter, call.refreshed(longer)]))
    return first.on(joined(how, map(call.refreshed, flows)))


def _sum(call: Call, first: Operand, second: Operand, factor: float = 1) -> Value:
    if isinstance(second, Value):
        second = second.on(second.flow.scaled(factor))
        return _independent(call, Sum, first, second) if isinstance(first, Value) else added(call, second, first)
    assert isinstance(first, Value)
    return added(call, first, second * factor)


def _product(call: Call, first: Operand, second: Operand) -> Value:
    if not isinstance(first, Value):
        first, second = second, first
    assert isinstance(first, Value)
    if not isinstance(second, Value):
        return _scaled(call, first, second)
    for x, other in ((first, second), (second, first)):  # activations that are written out
        (flow, factor), (gate, gain) = x.flow.unscaled, other.flow.unscaled
        if flow.gaussian and torch.equal(x.places, other.places):
            if gate is flow:
                return x.on(flow.then(Monomial(2)).scaled(factor * gain))
            if gate.before and gate.layer == Sigmoid() and (inner := gate.before.unscaled)[0] is flow and inner[1]:
                return x.on(gate.before.then(Silu()).scaled(factor * gain / inner[1]))
    return _independent(call, Product, first, second)


def _gated(call: Call, x: Value, dim: int) -> Value:
    value, gate = (part(call, x, half, False, False) for half in x.places.chunk(2, dim))
    return _independent(call, Product, value, gate.on(bent(call, gate.flow, Sigmoid())))


def _quotient(call: Call, x: Operand, divisor: Operand, rounding: str | None = None) -> Value:
    if rounding or isinstance(divisor, Value) or not isinstance(x, Value):
        call.refuse("divides by the values, or rounds, which no layer does.")
    return _scaled(call, x, 1 / torch.as_tensor(divisor, dtype=torch.float64))


def _concatenation(call: Call, parts: list[Value | Tensor], dim: int) -> Value:
    found = [one.as_vectors(dim) if isinstance(one, Value) and not one.wrapped else None for one in parts]
    if len(parts) == 1 and isinstance(parts[0], Value):
        return parts[0]
    if None in found:
        call.refuse("joins constants, or joins along an axis other than the channels, which no layer does.")
    values = _aligned(call, [one for one in found if one])
    if not all(torch.equal(one.sites.select(dim, 0), values[0].sites.select(dim, 0)) for one in values):
        call.refuse("pairs different samples or positions, which no layer does.")
    return values[0].with_channels(joined(Concat, (one.flow for one in values)), dim)


READERS: dict[str, Reader] = {
    **dict.fromkeys(("add", "sub", "subtract"), _sum),
    **dict.fromkeys(("mul", "multiply"), _product),
    **dict.fromkeys(("div", "divide", "true_divide"), _quotient),
    **dict.fromkeys(("cat", "concat", "concatenate"), _concatenation),
    "neg": lambda call, x: _scaled(call, x, -1),
    "glu": _gated,
}
