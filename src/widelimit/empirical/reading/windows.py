"""Reading what moves over the positions: padding, pools and interpolation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from widelimit.empirical.reading.calls import Call, Reader
from widelimit.empirical.reading.flows import Flow
from widelimit.empirical.reading.values import Ends, Value
from widelimit.networks.convolutions import Size
from widelimit.networks.pools import AvgPool, GlobalAvgPool, Resize, Select, SumPool

TAKES_MAXIMUM = "takes a maximum, which has no kernel in closed form"


def image(call: Call, x: Value, axes: int) -> list[int]:
    """The lengths of its axes, once it is known to be in PyTorch's order."""
    if not (x.is_image and len(x.spatial) == axes):
        call.refuse(
            f"takes (samples, channels, and {axes} axes of positions), but its input of shape {tuple(x.places.shape)} "
            "holds something else. Do not turn channels into positions, nor merge or reorder the positions' axes."
        )
    return list(x.spatial)


def per_axis(value: int | Sequence[int], axes: int) -> list[int]:
    return [value] * axes if isinstance(value, int) else list(value) * (axes // len(value))


def setting(values: Sequence[int]) -> Size:
    return values[0] if len(set(values)) == 1 else tuple(values)


def cropped(flow: Flow, ends: Sequence[Ends]) -> Flow:
    slices = [slice(before or None, -after or None) for before, after in ends]
    return flow.then(Select(*slices)) if any(map(any, ends)) else flow


def padded(flow: Flow, ends: Sequence[Ends]) -> Flow:
    """With zeros. A negative number crops."""
    zeros = [max(*pair, 0) for pair in ends]
    flow = flow.then(AvgPool(1, padding=setting(zeros))) if any(zeros) else flow
    return cropped(flow, [(most - before, most - after) for most, (before, after) in zip(zeros, ends, strict=True)])


def centred(spans: Sequence[int]) -> list[Ends]:
    """The padding that keeps the size."""
    return [((span - 1) // 2, span // 2) for span in spans]


def slid(
    call: Call, x: Value, add: Callable[..., Flow], spans: Sequence[int], strides: Sequence[int], ends: Sequence[Ends]
) -> Value:
    """`add(flow, stride=, padding=)` appends the window's layer. PyTorch pads by `ends`, and then takes `strides`."""
    flow, same, stride = x.flow, centred(spans), setting(strides)
    if x.wrapped:
        extra = [(whole[0] - one[0], whole[1] - one[1]) for whole, one in zip(same, x.wrapped, strict=True)]
        if min(map(min, extra)) >= 0 and not any(map(any, ends)):
            # With a stride, "circular" would start elsewhere than PyTorch does.
            flow = cropped(add(flow, stride=1, padding="circular"), extra)
            return Value.in_order(flow if stride == 1 else flow.then(AvgPool(1, stride=stride)), x.samples)
        call.change("has a circular padding beyond its window's own", "it pads with zeros")
        flow = padded(flow, x.wrapped)
    padding: str | Size = setting([before for before, _ in ends]) or "valid"
    if stride == 1 and list(ends) == same:
        padding = "same"
    elif any(before != after for before, after in ends):
        flow, padding = padded(flow, ends), "valid"
    return Value.in_order(add(flow, stride=stride, padding=padding), x.samples)


def _pad(call: Call, x: Value, amounts: list[int], mode: str = "constant", value: float | None = None) -> Value:
    ends = [(0, 0)] * (x.places.ndim - len(amounts) // 2) + list(zip(amounts[-2::-2], amounts[::-2], strict=True))
    if not any(amounts):
        return x
    dim = 1 if x.is_image else -1
    first = replace(x, places=x.places.movedim(dim, 1)) if x.places.ndim > 2 else x
    if not (first.is_image and ends[0] == ends.pop(dim) == (0, 0)):
        call.refuse("pads something other than the positions, which no layer does.")
    if mode == "circular" and dim == 1:
        return replace(x, wrapped=tuple(ends[1:]))
    if mode != "constant" or value:
        call.change(f"pads with {value if mode == 'constant' else repr(mode)}", "it pads with zeros")
    return Value.in_order(padded(x.flow, ends[1:]), x.samples, dim)


def _pool(call: Call, x: Value, size: Any, stride: Any, padding: Any, kind: type = AvgPool) -> Value:
    axes = int(call.name[-2])
    lengths, sizes, strides = image(call, x, axes), per_axis(size, axes), per_axis(stride or size, axes)
    lengths = [length + sum(pair) for length, pair in zip(lengths, x.wrapped or [(0, 0)] * axes, strict=True)]
    ends = []
    for length, span, step, zeros, outputs in zip(
        lengths, sizes, strides, per_axis(padding, axes), first_of(call.result).shape[2:], strict=True
    ):
        ends.append((zeros, max(zeros, (outputs - 1) * step + span - length - zeros)))
    if kind is AvgPool and any(before != after for before, after in ends):
        call.change("has ceil_mode=True, which shortens its last window", "that window is filled with zeros")
    return slid(call, x, lambda flow, **how: flow.then(kind(setting(sizes), **how)), sizes, strides, ends)


def first_of(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


def _average(
    call: Call, x: Value, size: Any, stride: Any, padding: Any, _: bool, zeros_count: bool, divisor: int | None = None
) -> Value:
    axes = int(call.name[-2])
    if divisor not in (None, 1, math.prod(per_axis(size, axes))):
        call.change("has a divisor_override", "it takes the mean")
    if divisor is None and not zeros_count and any(per_axis(padding, axes)):
        call.change("has count_include_pad=False", "its padded zeros count")
    return _pool(call, x, size, stride, padding, SumPool if divisor == 1 else AvgPool)


def _maximum(call: Call, x: Value, size: Any, stride: Any, padding: Any, dilation: Any, _: bool) -> Value:
    call.change(TAKES_MAXIMUM, "it takes the mean")
    axes = int(call.name[-2])
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(per_axis(size, axes), per_axis(dilation, axes), strict=True)]
    return _pool(call, x, spans, stride or size, padding)


def _adaptive(call: Call, x: Value, _: object) -> Value:
    if "max" in call.name:
        call.change(TAKES_MAXIMUM, "it takes the mean")
    shape = first_of(call.result).shape
    if shape == x.places.shape and not x.spatial:
        return x
    lengths, counts = image(call, x, int(call.name[-2])), shape[2:]
    if max(counts) == 1:
        vectors = Value.in_order(x.flow.then(GlobalAvgPool()), x.samples)
        return replace(vectors, places=vectors.places.view(shape))
    if all(count % length == 0 for length, count in zip(lengths, counts, strict=True)):  # as in VGG on small images
        return x if shape == x.places.shape else _interpolate(replace(call, name="nearest"), x, None, None)
    strides = [max(length // count, 1) for length, count in zip(lengths, counts, strict=True)]
    sizes = [-(-length // count) for length, count in zip(lengths, counts, strict=True)]
    if any(length % count > 1 or count > length for length, count in zip(lengths, counts, strict=True)):
        call.change("has windows of unequal size or distance", "it becomes a Resize")
        return Value.in_order(x.flow.then(Resize(setting(counts))), x.samples)
    return Value.in_order(x.flow.then(AvgPool(setting(sizes), stride=setting(strides))), x.samples)


def _interpolate(call: Call, x: Value, _: object, *options: Any) -> Value:
    counts, nearest = call.result.shape[2:], "nearest" in call.name
    pairs = list(zip(image(call, x, len(counts)), counts, strict=True))
    factors = options[-1] if isinstance(options[-1], list) else []
    even = all(length * factor == count for (length, count), factor in zip(pairs, factors, strict=False))
    if nearest:
        alike = all(count % length == 0 for length, count in pairs)
    else:
        alike = "linear" in call.name and not options[0] and all(count >= length for length, count in pairs)
    if not (even and alike):
        call.change("interpolates in another way than Resize does", "it becomes a Resize")
    return Value.in_order(x.flow.then(Resize(setting(counts), method="nearest" if nearest else "linear")), x.samples)


def of_each_rank(pattern: str, reader: Reader) -> dict[str, Reader]:
    return {pattern.format(axes): reader for axes in (1, 2, 3)}


READERS: dict[str, Reader] = {
    "pad": _pad,
    **of_each_rank("avg_pool{}d", _average),
    **of_each_rank("max_pool{}d", _maximum),
    **of_each_rank("adaptive_avg_pool{}d", _adaptive),
    **of_each_rank("adaptive_max_pool{}d", _adaptive),
    **of_each_rank("upsample_nearest{}d", _interpolate),
    **of_each_rank("_upsample_nearest_exact{}d", _interpolate),
    **{f"upsample_{kind}d": _interpolate for kind in ("linear1", "bilinear2", "trilinear3", "bicubic2")},
}
