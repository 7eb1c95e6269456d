"""From a graph, in which any value may feed any other, to layers in series and in branches."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from widelimit._util.errors import ArchitectureError
from widelimit.networks.activations import Identity
from widelimit.networks.containers import Container, Residual, Serial, Sum, leaves
from widelimit.networks.layers import Dropout, Layer
from widelimit.networks.lowering import Signal, entering
from widelimit.networks.powers import Polynomial

_MOST_LAYERS_IN_A_JOIN = 5000


@dataclass(eq=False)
class Flow:
    """A value of the module, as the chain of layers that gives it. Chains share their beginnings."""

    signal: Signal
    before: "Flow | None" = None
    layer: Layer = field(default_factory=Identity)
    own_rows: Sequence[int] = ()  # if the layer has weights, a number for each of its channels
    rows: frozenset[int] = frozenset()  # those that reach this value through no other weights
    parts: tuple["Flow", ...] = ()  # if the layer is a join, the values that it joins
    how: type[Container] | None = None
    _next: dict[object, "Flow"] = field(default_factory=dict)

    @classmethod
    def start(cls, shape: Sequence[int]) -> Self:
        return cls(entering(shape))

    @property
    def gaussian(self) -> bool:
        return not self.signal.not_gaussian_since

    @property
    def chain(self) -> list["Flow"]:
        """From the input to this value."""
        flows = [self]
        while flows[-1].before:
            flows.append(flows[-1].before)
        return flows[::-1]

    def then(self, *layers: Layer) -> "Flow":
        """For layers without weights. Equal ones give one flow, so that later joins find what their branches share."""
        flow = self
        for layer in layers:
            key = object() if isinstance(layer, Dropout) else layer
            if key not in flow._next:
                flow._next[key] = Flow(flow._through(layer), flow, layer, rows=flow.rows)
            flow = flow._next[key]
        return flow

    @property
    def unscaled(self) -> tuple["Flow", float]:
        """Without the constant factor that it ends in, and that factor."""
        if self.before and isinstance(self.layer, Polynomial):
            return self.before, self.layer.coefficients[1]
        return self, 1.0

    def scaled(self, factor: float) -> "Flow":
        """A sign changes no kernel: Gaussian values are symmetric, and others go only into products of two."""
        flow, earlier = self.unscaled
        factor = abs(factor * earlier)
        return flow if math.isclose(factor, 1, rel_tol=1e-14) else flow.then(Polynomial((0, factor)))

    def weighed(self, layer: Layer, rows: Sequence[int]) -> "Flow":
        return Flow(self._through(layer), self, layer, rows, frozenset(rows))

    def _through(self, layer: Layer) -> Signal:
        return replace(self.signal, steps=self.signal.steps[-1:], flattened=[]).through(layer)


def joined(how: type[Container], flows: Iterable[Flow]) -> Flow:
    """Their Sum, Product or Concat.

    Where the branches cross, each gets its own copy of the layers that they share. The kernel stays the same, since a
    value's kernel depends only on the kernels of the values that it is made of.
    """
    return _nested(how, _regrouped(how, _parts(how, flows)))


def _nested(how: type[Container], flows: list[Flow]) -> Flow:
    if len(flows) == 1:
        return flows[0]
    parts, chains = _parts(how, flows), [flow.chain for flow in flows]
    shared = sum(len(set(links)) == 1 for links in zip(*chains, strict=False))
    fork, key = chains[0][shared - 1], (how, *sorted(map(id, parts)))
    if key not in fork._next:
        groups: dict[object, list[Flow]] = {}  # branches that go on together are joined first
        for chain in chains:
            groups.setdefault(chain[shared] if len(chain) > shared else object(), []).append(chain[-1])
        ends = [_nested(how, group) for group in groups.values()]
        layer = _container(how, [[link.layer for link in end.chain[shared:]] for end in ends])
        rows = frozenset[int]().union(*(part.rows for part in parts))
        fork._next[key] = Flow(fork._through(layer), fork, layer, rows=rows, parts=tuple(parts), how=how)
    return fork._next[key]


def _parts(how: type[Container], flows: Iterable[Flow]) -> list[Flow]:
    return [part for flow in flows for part in (flow.parts if flow.how is how else [flow])]


def _regrouped(how: type[Container], parts: list[Flow]) -> list[Flow]:
    """With an earlier join in place of its parts, where another part is computed from it, as in ResNet and DenseNet."""
    earlier = dict.fromkeys(link for part in parts for link in part.chain if link.how is how)
    for join in sorted(earlier, key=lambda link: -len(link.parts)):
        if len(join.parts) < len(parts) and all(parts.count(one) >= join.parts.count(one) for one in join.parts):
            parts = [join, *parts]
            for one in join.parts:
                parts.remove(one)
    return parts


def _container(how: type[Container], branches: list[list[Layer]]) -> Layer:
    def single(layers: list[Layer]) -> Layer:
        return Serial(*layers) if len(layers) > 1 else layers[0] if layers else Identity()

    if how is Sum and len(branches) == 2:
        short, long = sorted(branches, key=len)
        layer: Layer = Residual(*long, shortcut=single(short) if short else None)
    else:
        layer = how(*map(single, branches))
    if sum(1 for _ in leaves(layer)) > _MOST_LAYERS_IN_A_JOIN:
        raise ArchitectureError(
            f"Its branches cross so often that they unfold to over {_MOST_LAYERS_IN_A_JOIN} layers."
        )
    return layer
