"""A module from `to_torch` knows its network. Only the sizes of its weights may have changed."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from widelimit.empirical.reading.calls import Call, Record, rounded
from widelimit.empirical.reading.weights import spreads
from widelimit.empirical.twin_dropout import Masks
from widelimit.empirical.twin_layers import Heads, Lookup, Offsets, Weights
from widelimit.networks.containers import Container
from widelimit.networks.layers import Dropout, Layer


def remeasured(net: Layer, twin: nn.Module, record: Record) -> Layer:
    measured = _measured(twin, "", record)

    def rebuilt(layer: Layer) -> Layer:
        return layer._with_parts(*map(rebuilt, layer._parts)) if isinstance(layer, Container) else next(measured)

    return rebuilt(net)


def _measured(part: nn.Module, path: str, record: Record) -> Iterator[Layer]:
    """The layers that are not containers, in order."""
    if not isinstance(layer := getattr(part, "layer", None), Layer):
        for name, inner in part.named_children():
            yield from _measured(inner, f"{path}.{name}".lstrip("."), record)
        return
    call = Call("", f"layer {path!r} ({type(layer).__name__})", lambda places: places, None, record)
    if isinstance(part, Weights):
        yield replace(layer, **_stds(call, part))
    elif isinstance(part, Heads):
        for inner in (part.keys, part.values):
            call.has_size_one(_stds(call, inner)["w_std"], inner.weight.numel())
        yield replace(layer, **_stds(call, part.output))
    elif isinstance(part, Offsets):
        yield replace(part.layer, std=rounded(part.scale * call.spread(part.weight, "vectors").size))
    elif isinstance(part, Lookup):
        call.has_size_one(call.spread(part.weight, "weights").size, part.weight.numel())
        yield layer
    else:
        yield Dropout(0) if isinstance(part, Masks) and not part.dropping else layer


def _stds(call: Call, part: Weights) -> dict[str, float]:
    outputs = part.weight.shape[: -1 - len(part.windows)].numel()
    w, b = spreads(call, part.weight, part.bias, outputs)
    return {"w_std": rounded(w.size * part.w_scale), "b_std": rounded(b.size * part.b_scale)}
