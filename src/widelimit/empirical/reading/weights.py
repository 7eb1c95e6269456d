"""Reading the layers that have weights."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from widelimit.empirical.reading.calls import Call, Reader, Spread, rounded
from widelimit.empirical.reading.flows import Flow
from widelimit.empirical.reading.values import Value
from widelimit.empirical.reading.windows import centred, cropped, image, of_each_rank, padded, per_axis, setting, slid
from widelimit.networks.convolutions import Conv, ConvTranspose
from widelimit.networks.layers import Attention, Dense, Embedding, Positions, Weighted

# b_std=0 would mean no bias, but one that starts at 0 is trained, and adds 1 to the standard NTK.
BLANK_BIAS = 1e-10


def _bias_spread(call: Call, bias: Tensor | None) -> Spread:
    if bias is None or not (bias.requires_grad or bias.any()):
        return Spread(0.0)
    size, factor = call.spread(bias, "biases")
    return Spread(rounded(size) or BLANK_BIAS, factor)


def spreads(call: Call, weight: Tensor, bias: Tensor | None, outputs: int) -> tuple[Spread, Spread]:
    """Their sizes are `w_std` and `b_std`."""
    size, factor = call.spread(weight, "weights")
    return Spread(rounded(size * math.sqrt(weight.numel() / outputs)), factor), _bias_spread(call, bias)


def _affine(call: Call, flow: Flow, kind: Callable[..., Weighted], w: Spread, b: Spread) -> Flow:
    """c W x + β b = β (W (c / β) x + b), which keeps the gradients by W and b too."""
    return call.weighed(flow.scaled(w.factor / b.factor), kind(w_std=w.size, b_std=b.size)).scaled(b.factor)


def _linear(call: Call, x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    if weight.ndim > 2:
        call.refuse("multiplies by several matrices at once, which no layer does.")
    vectors = x.as_vectors(-1) or call.refuse(
        "acts on an axis that holds neither the channels of one position nor a whole sample, which no layer does."
    )
    width = call.result.shape[-1] if weight.ndim == 2 else 1
    flow = _affine(call, vectors.flow, partial(Dense, width), *spreads(call, weight, bias, width))
    result = vectors.with_channels(flow, -1)
    return replace(result, places=result.places.reshape(call.result.shape))


def _bias_and_product(call: Call, bias: Tensor, x: Value, weight: Tensor, beta: float, alpha: float) -> Value:
    product = _linear(call, x, weight)
    return added(call, product.on(product.flow.scaled(alpha)), bias * beta)


def _ungrouped(call: Call, groups: int) -> None:
    if groups > 1:
        call.change("has groups of channels, which no layer has", "it is not grouped")


def _convolution(
    call: Call, x: Value, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Value:
    _ungrouped(call, groups)
    axes, width = int(call.name[-2]), call.result.shape[1]
    zeros = per_axis(0 if isinstance(padding, str) else padding, axes)
    one_plane = axes == 2 and len(x.spatial) == 1 and x.places.shape[1] == 1 and x.has_channels_on(-1)
    if one_plane and weight.shape[-1] == x.channels and call.result.shape[-1] == 1 and not (zeros[-1] or x.wrapped):
        # A text CNN takes the channels for an image's last axis, which its filters span.
        line, sequence = replace(call, name="conv1d"), replace(x, places=x.places[:, 0].mT)
        result = _convolution(line, sequence, weight[:, 0].mT, bias, stride[:1], zeros[:1], dilation[:1], 1)
        return replace(result, places=result.places[..., None])
    found, sizes, gaps = spreads(call, weight, bias, width), weight.shape[2:], per_axis(dilation, axes)
    unpadded = not (x.wrapped or any(zeros))
    if unpadded and not x.spatial and x.places.shape[1:] == (x.channels, *[1] * axes) and max(sizes) == 1:
        return x.with_channels(_affine(call, x.flow, partial(Dense, width), *found), 1)  # after a global pool
    image(call, x, axes)
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, gaps, strict=True)]

    def add(flow: Flow, **how: Any) -> Flow:
        return _affine(call, flow, partial(Conv, width, setting(sizes), dilation=setting(gaps), **how), *found)

    ends = centred(spans) if padding == "same" else list(zip(zeros, zeros, strict=True))
    return slid(call, x, add, spans, per_axis(stride, axes), ends)


def _transposed(call: Call, x: Value, weight: Tensor, bias: Tensor | None, *settings: Any) -> Value:
    stride, padding, output_padding, groups, dilation = settings
    _ungrouped(call, groups)
    axes, width = len(image(call, x, int(call.name[-2]))), call.result.shape[1]
    strides, crops, extras, gaps = (per_axis(one, axes) for one in (stride, padding, output_padding, dilation))
    more_inputs, both, rest = [], [], []
    for step, crop, extra in zip(strides, crops, extras, strict=True):
        more_inputs.append((0, count := -(-max(extra - crop, 0) // step)))
        both.append(min(crop, after := crop - extra + count * step))
        rest.append((crop - both[-1], after - both[-1]))
    how: dict[str, Any] = {"stride": setting(strides), "padding": setting(both), "dilation": setting(gaps)}
    kind = partial(ConvTranspose, width, setting(weight.shape[2:]), **how)
    flow = _affine(call, padded(x.flow, more_inputs), kind, *spreads(call, weight, bias, width))
    return Value.in_order(cropped(flow, rest), x.samples)


def _embedding(call: Call, table: Tensor, x: Value, padding_token: int, by_frequency: bool, _: bool) -> Value:
    if x.flow.before or x.spatial:
        call.refuse("looks up something other than the input's tokens, shaped (samples, length).")
    size, factor = call.spread(table, "weights")
    vocabulary, width = table.shape
    if padding_token >= 0:
        call.change("has a padding_idx, whose vector is not trained", "that is a token like any other")
        size *= math.sqrt(vocabulary / max(int(table.any(1).sum()), 1))
    if by_frequency:
        call.change("has scale_grad_by_freq=True", "its gradients are not scaled")
    if not call.has_size_one(size, table.numel(), "that becomes a factor, which keeps the NNGP but not the NTK"):
        factor *= rounded(size)
    flow = call.weighed(x.flow, Embedding(vocabulary, width)).scaled(factor)
    return Value(flow, x.places[..., None] * width + torch.arange(width))


def _attention(
    call: Call, query: Value, key: Value, value: Value, mask: Any, _: float, causal: bool, *__: Any
) -> Value:
    parts = [one.flow.unscaled[0] for one in (query, key, value) if isinstance(one, Value)]
    source, heads = parts[0].before, query.places.shape[1]
    sizes = [flow.layer.w_std for flow in parts if flow.before is source and isinstance(flow.layer, Dense)]
    plain = len(sizes) == 3 and len(query.spatial) == 1 and not isinstance(mask, Value)
    if not (source and plain and all(one.axes_along([-2]) == {1} for one in (query, key, value))):
        call.refuse("is not the self-attention of three linear maps of one sequence, which alone has a relative.")
    call.change("is attention, whose limit needs tied queries and keys", "it becomes Attention")
    if mask is not None:
        hidden = ~mask if mask.dtype == torch.bool else mask != 0
        causal = bool((hidden == torch.ones_like(hidden).triu(1)).all())
        if hidden.any() and not causal:
            call.change("has a mask that is not the causal one", "that is left out")
    settings: dict[str, Any] = {"qk_std": rounded(sizes[0] * sizes[1]), "w_std": sizes[2], "causal": causal}
    layer = Attention(value.channels, heads=heads if query.places.ndim == 4 else 1, **settings)
    return value.on(call.weighed(source, layer).scaled(value.flow.unscaled[1]))


def added(call: Call, x: Value, term: Tensor | float) -> Value:
    """With something that does not depend on the input: a bias, or a vector for each position."""
    if call.result.shape != x.places.shape:
        call.refuse("broadcasts the values to another shape, which no layer does.")
    term = torch.as_tensor(term)
    if not (term.requires_grad or term.any()):
        return x
    entries = term.expand(x.places.shape).flatten()[x.places.flatten().argsort()].view(x.samples, -1, x.channels)
    shared = bool((entries == entries[0]).all()) and term.requires_grad
    if shared and term.numel() == x.channels and bool((entries == entries[0, 0]).all()):
        flow, factor = x.flow.unscaled
        if flow.before and isinstance(layer := flow.layer, Dense | Conv | ConvTranspose) and not layer.b_std:
            b_std, own = _bias_spread(call, entries[0, 0])  # as in `_affine`
            return x.on(
                flow.before.scaled(factor / own).weighed(replace(layer, b_std=b_std), flow.own_rows).scaled(own)
            )
    elif shared and x.spatial and term.numel() >= entries[0].numel():
        std, own = call.spread(entries[0], "vectors")
        return x.on(x.flow.scaled(1 / own).then(Positions(rounded(std))).scaled(own))
    call.change("adds a term that is neither a layer's bias nor a trained vector for each position", "it is left out")
    return x


READERS: dict[str, Reader] = {
    **dict.fromkeys(("linear", "matmul", "mm", "mv"), _linear),
    "addmm": _bias_and_product,
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
    **of_each_rank("conv{}d", _convolution),
    **of_each_rank("conv_transpose{}d", _transposed),
}
