"""Running learned patch layers. Saved models hold the arrays, and this code is part of their format.

Filters come in mirror pairs, and every vector is kept as an even part, which mirroring an image leaves alone, and an
odd part, which it negates. A pair's two responses are then even ± odd, for the price of one.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import require
from widelimit._util.pytorch import Tensor, torch
from widelimit.features.devices import BATCH_GROWTH, on_best_device

_VALUES_IN_CACHE = 1 << 17
_POSITIONS_PER_BATCH = 1024
_SMALLEST_RESPONSE = 1e-5  # keeps the square root from magnifying rounding error


def patches(images: Tensor, height: int, width: int) -> Tensor:
    """(n, rows, columns, height × width × channels)."""
    return images.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3).flatten(3)


@dataclass
class PatchLayer:
    """Arrays are named in the model file as they are here."""

    whitening: Tensor  # (height, width, channels, directions), with the even directions first
    shift: Tensor
    softness: Tensor  # a patch is scaled by 1 / √(its squared norm + this)
    threshold: Tensor
    even_filters: Tensor
    odd_filters: Tensor
    # For the features, and then for the next layer: Gaussian windows along both axes, and the channels to keep.
    down: list[Tensor]
    across: list[Tensor]
    even_channels: list[Tensor]
    odd_channels: list[Tensor]

    def arrays(self, number: int) -> dict[str, Array]:
        named: dict[str, Array] = {}
        for name, value in vars(self).items():
            parts = (
                {f"{name}.{at}": part for at, part in enumerate(value)} if isinstance(value, list) else {name: value}
            )
            named |= {f"{number}.{key}": part.contiguous().numpy() for key, part in parts.items()}
        return named

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], number: int) -> Self:
        def member(key: str) -> Tensor | list[Tensor]:
            return (
                tensors[key]
                if key in tensors
                else [tensors[f"{key}.{at}"] for at in (0, 1) if f"{key}.{at}" in tensors]
            )

        return cls(*(member(f"{number}.{field.name}") for field in fields(cls)))  # type: ignore[arg-type]

    def pooled(self, images: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each pair of windows, the even and odd responses, as (n, rows, columns, pairs of filters)."""
        white = (patches(images, *self.whitening.shape[:2]) @ self.whitening.flatten(0, 2)).sub_(self.shift)
        white *= white.square().sum(-1, keepdim=True).add_(self.softness).rsqrt_()
        (count, height, width, _), (split, pairs) = white.shape, self.even_filters.shape
        even, odd = white[..., :split].flatten(0, 2), white[..., split:].flatten(0, 2)
        down = torch.cat(self.down)
        strips = images.new_empty(2, count, len(down), width, pairs)
        for at in spans(pairs, max(64, _VALUES_IN_CACHE // len(even) // 64 * 64) if images.is_cpu else pairs):
            shared, signed = torch.addmm(-self.threshold, even, self.even_filters[:, at]), odd @ self.odd_filters[:, at]
            for strip, response in zip(strips, (shared + signed, shared.sub_(signed)), strict=True):
                strip[..., at] = (down @ response.relu_().view(count, height, -1)).unflatten(-1, (width, -1))
        result = []
        for across, strip in zip(self.across, strips.split([len(part) for part in self.down], 2), strict=True):
            plain, mirrored = (across @ strip).add_(_SMALLEST_RESPONSE).sqrt_()
            result.append((plain + mirrored, plain - mirrored))
        return result

    def __call__(self, images: Tensor) -> list[Tensor]:
        """The features, as (n, frequencies × channels), and the next layer's images if there is one."""
        parts = zip(self.pooled(images), self.even_channels, self.odd_channels, strict=True)
        grid, *following = (torch.cat([even @ left, odd @ right], -1) for (even, odd), left, right in parts)
        waves = torch.kron(_cosines(grid.shape[1]), _cosines(grid.shape[2])).to(grid.device)
        return [(waves @ grid.flatten(1, 2)).flatten(1), *following]

    def odd_features(self) -> Tensor:
        counts = torch.tensor([self.even_channels[0].shape[1], self.odd_channels[0].shape[1]])
        odd_channel = torch.tensor([False, True]).repeat_interleave(counts)
        odd_wave = (torch.arange(len(self.across[0])) % 2 == 1).repeat(len(self.down[0]))
        return (odd_wave[:, None] != odd_channel).flatten()


def _cosines(size: int) -> Tensor:
    """The cosine transform. It gathers a smooth grid's variance in few values, and each is even or odd."""
    waves = torch.cos(math.pi / size * (torch.arange(size) + 0.5) * torch.arange(size)[:, None])
    return waves / waves.norm(dim=1, keepdim=True)


def batch_size(shape: tuple[int, ...]) -> int:
    return max(1, _POSITIONS_PER_BATCH // (shape[0] * shape[1]))


def working_bytes(shape: tuple[int, ...], filters: int, size: int) -> int:
    positions = batch_size(shape) * shape[0] * shape[1]
    return 4 * (positions * (3 * filters + 4 * size * size * shape[2] + 1000) + 8 * _VALUES_IN_CACHE)


def scaled(x: Array, arrays: Mapping[str, Array]) -> Tensor:
    with np.errstate(over="ignore"):
        return torch.from_numpy(np.array((x - arrays["mean"]) / arrays["spread"], np.float32, order="C"))


def patch_features(key: str, arrays: Mapping[str, Array], depth: int, x: Array, memory: int) -> Array:
    """`key` identifies the arrays."""
    filters = 2 * max(arrays[f"{number}.even_filters"].shape[1] for number in range(depth))
    remedy = "That is their share of the memory. Allow more, or use smaller images or fewer filters."
    needed = working_bytes(x.shape[1:], filters, max(arrays["0.whitening"].shape[:2]))
    require(needed, memory, "The features of one image", remedy)

    def run(x: Array, device: str) -> Array:
        tensors = {name: torch.from_numpy(value).to(device) for name, value in arrays.items()}
        layers = [PatchLayer.of(tensors, number) for number in range(depth)]
        result = np.empty((len(x), len(arrays["columns"])), np.float32)
        for rows in spans(len(x), batch_size(x.shape[1:]) * BATCH_GROWTH.get(device, 1)):
            images, parts = [scaled(x[rows], arrays).to(device)], []
            for layer in layers:
                features, *images = layer(*images)
                parts.append(features)
            chosen = torch.cat(parts, 1)[:, tensors["columns"]]
            result[rows] = ((chosen - tensors["centre"]) * tensors["gains"]).cpu().numpy()
        return result

    result = on_best_device(key, run, x)
    if not np.isfinite(result).all():
        raise WidelimitError("The features overflow float32. Scale these images as the training images were.")
    return result
