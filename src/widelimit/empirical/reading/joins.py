"""Reading sums, products and concatenations."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from widelimit._util.errors import ArchitectureError
from widelimit.empirical.reading.calls import Call, Reader, rounded
from widelimit.empirical.reading.flows import Flow, joined
from widelimit.empirical.reading.values import Value
from widelimit.empirical.reading.weights import added
from widelimit.networks.containers import Concat, Container, Product, Sum
from widelimit.networks.powers import Monomial
from widelimit.networks.smooth import Sigmoid, Silu

Operand = Value | Tensor | float


def _scaled(call: Call, x: Value, factor: Tensor | float) -> Value:
    """A sign changes no kernel: Gaussian values are symmetric, and others go only into products of two."""
    factor = torch.as_tensor(factor, dtype=torch.float64)
    if call.result.shape != x.places.shape:
        call.refuse("broadcasts the values to another shape, which no layer does.")
    if not factor.requires_grad and factor.numel() == 1 and factor.abs() == 1:
        return x
    size, problem = factor.square().mean().sqrt().item(), "multiplies by a factor, which no layer does"
    if x.flow.own_rows and hasattr(layer := x.flow.layer, "w_std"):
        call.change(problem, "it goes into the weights before it, which keeps the NNGP but not the NTK")
        w_std, b_std = (rounded(size * getattr(layer, key)) for key in ("w_std", "b_std"))
        return x.on(x.flow.with_settings(w_std=w_std, b_std=b_std))
    call.change(problem, "a fresh 1×1 convolution or Dense of that size takes its place")
    return x.on(call.refreshed(x.flow, rounded(size)))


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
        second = second if abs(factor) == 1 else _scaled(call, second, factor)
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
        if x.flow.gaussian and torch.equal(x.places, other.places):
            if other.flow is x.flow:
                return x.on(x.flow.then(Monomial(2)))
            if other.flow.before is x.flow and other.flow.layer == Sigmoid():
                return x.on(x.flow.then(Silu()))
    return _independent(call, Product, first, second)


def _quotient(call: Call, x: Operand, divisor: Operand, rounding: str | None = None) -> Value:
    if rounding or isinstance(divisor, Value) or not isinstance(x, Value):
        call.refuse("divides by the values, or rounds, which no layer does.")
    return _scaled(call, x, 1 / torch.as_tensor(divisor, dtype=torch.float64))


def _concatenation(call: Call, parts: list[Value | Tensor], dim: int) -> Value:
    found = [part.as_vectors(dim) if isinstance(part, Value) and not part.wrapped else None for part in parts]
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
}
