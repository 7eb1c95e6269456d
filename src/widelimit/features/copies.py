"""Independent copies of one network, side by side in one batch. Values have the shape (n, *spatial, copies, width)."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import require
from widelimit._util.pytorch import Tensor, torch
from widelimit.empirical.twin import apply_fixed, convolve
from widelimit.features.devices import BATCH_GROWTH, on_best_device
from widelimit.features.ensemble import Ensemble, Weighted, normal_draws
from widelimit.networks.activations import Activation, Relu
from widelimit.networks.layers import Container, Conv, Dense, Flatten, Layer, LayerNorm, Residual

_VALUES_PER_BATCH = 1 << 19  # of the largest layer, which then stays in cache
_WEIGHTS_PER_BATCH = 1 << 21
_LIVE_TENSORS = 8

Step = Callable[[Tensor], Tensor]


class _Copies(NamedTuple):
    seed: int
    numbers: range
    device: str


def run_copies(ensemble: Ensemble, x: Array, copies: range, memory: int) -> Array:
    """The copies' outputs side by side, as (n, copies × columns), in float32."""
    least = 4 * (_LIVE_TENSORS * ensemble.largest_values + 4 * ensemble.parameters)
    require(
        least, memory, "One copy of the network", "That is its share of the memory. Allow more, or a smaller width."
    )
    result = on_best_device(ensemble, partial(_run, ensemble, copies, memory // least), x)
    if not np.isfinite(result).all():
        raise WidelimitError("The features overflow float32. Scale the inputs down, or lower w_std or the depth.")
    return result.reshape(len(x), -1)


def _run(ensemble: Ensemble, copies: range, most: int, x: Array, device: str) -> Array:
    values = max(1, min(_VALUES_PER_BATCH * BATCH_GROWTH.get(device, 1) // ensemble.largest_values, most))
    # Grouped convolutions are slower than plain ones, so copies only fill what the samples leave of a batch.
    together = max(1, min(values // len(x), _WEIGHTS_PER_BATCH // ensemble.parameters, len(copies)))
    result = np.empty((len(x), len(copies), ensemble.columns_per_copy), np.float32)
    with np.errstate(over="ignore"):
        inputs = torch.from_numpy(np.array(x, np.float32, order="C"))[..., None, :].to(device)
    for group in spans(len(copies), together):
        network = _step(ensemble.body, iter(ensemble.weighted), _Copies(ensemble.seed, copies[group], device))
        for rows in spans(len(x), values // together):
            result[rows, group] = network(inputs[rows]).cpu().numpy()
    return result


def _step(layer: Layer, weighted: Iterator[Weighted], copies: _Copies) -> Step:
    if isinstance(layer, Dense | Conv):
        return _affine(next(weighted), *copies)
    if isinstance(layer, Container):
        steps = [_step(inner, weighted, copies) for inner in layer.layers]

        def chain(x: Tensor) -> Tensor:
            for step in steps:
                x = step(x)
            return x

        return (lambda x: chain(x.clone()) + x) if isinstance(layer, Residual) else chain
    if isinstance(layer, Flatten):  # channel by channel, so that the last copy can be cut short
        return lambda x: x.movedim((-2, -1), (1, 2)).flatten(2)
    if isinstance(layer, Activation | LayerNorm):  # they act on the last axis alone
        return Tensor.relu_ if isinstance(layer, Relu) else partial(apply_fixed, layer)
    return lambda x: apply_fixed(layer, x.movedim(-2, 1).flatten(0, 1)).unflatten(0, (len(x), -1)).movedim(1, -2)


def _affine(spec: Weighted, seed: int, copies: range, device: str) -> Step:
    layer, area = spec.layer, [window.size for window in spec.windows]
    fan_in, drawn = math.prod(area) * spec.channels, layer.width // (1 + spec.paired)
    draws = torch.from_numpy(np.stack([normal_draws(seed, copy, spec.number, drawn, fan_in + 1) for copy in copies]))
    draws = draws.to(device)
    weight, bias = draws[..., 1:] * (layer.w_std / math.sqrt(fan_in)), draws[..., 0] * layer.b_std
    filters = weight.reshape(len(copies) * drawn, *area, spec.channels).movedim(-1, 1)

    def apply(x: Tensor) -> Tensor:
        if spec.windows:  # the input is one copy, shared by all
            h = convolve(x.flatten(-2), filters, spec.windows, x.shape[-2]).unflatten(-1, (len(copies), drawn))
        else:
            h = torch.einsum("...gi,goi->...go", x, weight)
        h = h.add_(bias) if layer.b_std else h
        return torch.cat([h, -h], -1) if spec.paired else h

    return apply
