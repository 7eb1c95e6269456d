"""Dropout whose mask is a hash of the sample, so that equal samples share it, also under `vmap`."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from widelimit.empirical.twin_layers import Samples
from widelimit.networks.layers import Dropout

# Those of SplitMix64 (Steele et al. 2014), as signed numbers.
_STEP, _FIRST, _SECOND = (one - (1 << 64) for one in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_BITS = 53


class Masks(nn.Module):
    """Each call in training draws new masks, and after `eval()` there are none.

    The empirical kernels clear `training` without a call of `eval()`. They get the masks of `salt`, which never change.
    """

    _takes_samples = True

    def __init__(self, layer: Dropout, salt: int) -> None:
        super().__init__()
        self.layer, self.salt, self.dropping = layer, salt, True

    def extra_repr(self) -> str:
        return repr(self.layer)

    def train(self, mode: bool = True) -> Self:
        self.dropping = mode
        return super().train(mode)

    def forward(self, x: Tensor, samples: Samples | None = None) -> Tensor:
        if not (self.dropping and self.layer.p):
            return x
        keys = torch.randint(1 << 62, (), device=x.device) if self.training else torch.tensor(self.salt)
        for part in samples or [x]:
            keys = keys if part is None else _hashed(part, keys)
        draws = _stream(keys, math.prod(x.shape[1:])) & ((1 << _BITS) - 1)
        return x * (draws >= int(self.layer.p * (1 << _BITS))).reshape(x.shape) / (1 - self.layer.p)


def _hashed(values: Tensor, keys: Tensor) -> Tensor:
    """A new key for each sample."""
    mantissas, exponents = torch.frexp(values.detach().flatten(1).double())
    places = _stream(keys.to(values.device), mantissas.shape[1])
    return _scrambled(_scrambled(places + (mantissas * (1 << _BITS)).long()) + exponents).sum(1)


def _stream(keys: Tensor, count: int) -> Tensor:
    return _scrambled(keys[..., None] + torch.arange(count, device=keys.device) * _STEP)


def _scrambled(bits: Tensor) -> Tensor:
    for shift, factor in ((30, _FIRST), (27, _SECOND), (31, 1)):
        bits = (bits ^ ((bits >> shift) & ((1 << (64 - shift)) - 1))) * factor  # `>>` alone would copy the sign
    return bits
