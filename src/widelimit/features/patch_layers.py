"""Running learned patch layers. Saved models hold the arrays, and this code is part of their format.

Filters come in mirror pairs, and every vector is kept as an even part, which mirroring an image leaves alone, and an
odd part, which it negates. A pair's two responses are then even ± odd, for the price of one.

A layer of NumPy's arrays runs compiled code, and one of PyTorch's runs on a card too.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, Self, TypeVar

import numpy as np

from widelimit._util.blas import on_one_blas_thread
from widelimit._util.byte_codes import LARGEST_CODE
from widelimit._util.checks import Array, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.lazy import lazy_property
from widelimit._util.memory import require
from widelimit._util.pytorch import Tensor, torch
from widelimit._util.threads import run_all, thread_count
from widelimit.features.devices import BATCH_GROWTH, on_best_device
from widelimit.features.patch_responses import SMALLEST_RESPONSE, packed, pooled_responses

Result = TypeVar("Result")
_VALUES_IN_CACHE = 1 << 17
_POSITIONS_PER_BATCH, _POSITIONS_PER_COMPILED_BATCH = 1024, 16384


def times(values: Any, matrix: Any) -> Any:
    """Along the last axis, as one product."""
    *others, last = values.shape
    return (values.reshape(math.prod(others), last) @ matrix).reshape(*others, matrix.shape[1])


def with_margin(images: Any, margin: int) -> Any:
    rows, columns = (np.arange(-margin, side + margin).clip(0, side - 1) for side in images.shape[1:3])
    return images[:, rows][:, :, columns] if margin else images


def _joined(parts: Sequence[Any]) -> Any:
    return np.concatenate(parts, -1) if isinstance(parts[0], np.ndarray) else torch.cat(list(parts), -1)


@dataclass
class PatchLayer:
    """Arrays are named in the model file as they are here."""

    whitening: Any  # (height, width, channels, directions), with the even directions first
    shift: Any
    softness: Any  # a patch is scaled by 1 / √(its squared norm + this)
    threshold: Any
    even_filters: Any
    odd_filters: Any
    # For the features, and then for the next layer: Gaussian windows along both axes, and the channels to keep.
    down: list[Any]
    across: list[Any]
    even_channels: list[Any]
    odd_channels: list[Any]
    # Each holds an array of one whole number, or nothing for 0.
    margin: list[Any]
    signless: list[Any]

    def arrays(self, number: int) -> dict[str, Array]:
        named: dict[str, Array] = {}
        for name, value in ((field.name, getattr(self, field.name)) for field in fields(self)):
            parts = (
                {f"{name}.{at}": part for at, part in enumerate(value)} if isinstance(value, list) else {name: value}
            )
            named |= {f"{number}.{key}": part.contiguous().numpy() for key, part in parts.items()}
        return named

    @classmethod
    def of(cls, arrays: Mapping[str, Any], number: int) -> Self:
        def member(key: str) -> Any:
            return arrays[key] if key in arrays else [arrays[f"{key}.{at}"] for at in (0, 1) if f"{key}.{at}" in arrays]

        return cls(*(member(f"{number}.{field.name}") for field in fields(cls)))

    @lazy_property
    def _packed(self) -> Array:
        return packed(self.even_filters, self.odd_filters)

    def _whitened(self, images: Any) -> Any:
        images = with_margin(images, sum(int(one[0]) for one in self.margin))
        height, width, channels, directions = self.whitening.shape
        rows, columns = images.shape[1] - height + 1, images.shape[2] - width + 1
        patches = _joined([images[:, i : i + rows, j : j + columns] for i, j in np.ndindex(height, width)])
        white = times(patches, self.whitening.reshape(height * width * channels, directions))
        white -= self.shift
        white *= ((white * white).sum(-1)[..., None] + self.softness) ** -0.5
        return white

    def pooled(self, images: Any) -> list[Any]:
        """For each pair of windows, the even and then the odd responses, as (n, rows, columns, pairs of filters)."""
        white, (split, pairs) = self._whitened(images), self.even_filters.shape
        if not isinstance(white, np.ndarray):
            return self._pooled_in_torch(white)
        windows = list(zip(self.down, self.across, strict=True))
        padded = pooled_responses(white, self._packed, split, self.threshold, windows, bool(self.signless))
        return [half[..., :pairs] for both in padded for half in both]

    def _pooled_in_torch(self, white: Tensor) -> list[Tensor]:
        (count, height, width, _), (split, pairs) = white.shape, self.even_filters.shape
        even, odd = white[..., :split].flatten(0, 2), white[..., split:].flatten(0, 2)
        down = torch.cat(self.down)
        strips = white.new_empty(2, count, len(down), width, pairs)
        for at in spans(pairs, max(64, _VALUES_IN_CACHE // len(even) // 64 * 64) if white.is_cpu else pairs):
            shared, signed = torch.addmm(-self.threshold, even, self.even_filters[:, at]), odd @ self.odd_filters[:, at]
            for strip, response in zip(strips, (shared + signed, shared.sub_(signed)), strict=True):
                if self.signless:
                    response.add_(self.threshold).abs_().sub_(self.threshold)
                strip[..., at] = (down @ response.relu_().view(count, height, -1)).unflatten(-1, (width, -1))
        result = []
        for across, strip in zip(self.across, strips.split([len(part) for part in self.down], 2), strict=True):
            plain, mirrored = (across @ strip).add_(SMALLEST_RESPONSE).sqrt_()
            result += [plain + mirrored, plain - mirrored]
        return result

    def __call__(self, images: Any) -> list[Any]:
        """The features, as (n, frequencies × channels), and the next layer's images if there is one."""
        pooled = self.pooled(images)
        even, odd = map(times, pooled[::2], self.even_channels), map(times, pooled[1::2], self.odd_channels)
        grid, *following = map(_joined, zip(even, odd, strict=True))
        count, rows, columns, channels = grid.shape
        waves: Any = _waves(rows, columns)
        waves = waves.numpy() if isinstance(grid, np.ndarray) else waves.to(grid.device)
        return [(waves @ grid.reshape(count, rows * columns, channels)).reshape(count, -1), *following]

    def odd_features(self) -> Array:
        odd_channel = np.repeat([False, True], [self.even_channels[0].shape[1], self.odd_channels[0].shape[1]])
        odd_wave = np.tile(np.arange(len(self.across[0])) % 2 == 1, len(self.down[0]))
        return np.not_equal.outer(odd_wave, odd_channel).ravel()


@cache
def _waves(rows: int, columns: int) -> Tensor:
    """The cosine transform. It gathers a smooth grid's variance in few values, and each is even or odd."""
    both = (torch.cos(math.pi / n * (torch.arange(n) + 0.5) * torch.arange(n)[:, None]) for n in (rows, columns))
    return torch.kron(*(waves / waves.norm(dim=1, keepdim=True) for waves in both))


def batch_size(shape: tuple[int, ...]) -> int:
    """For PyTorch."""
    return max(1, _POSITIONS_PER_BATCH // (shape[0] * shape[1]))


def image_bytes(shape: tuple[int, ...], filters: int, size: int) -> int:
    """The work on one image, in the layer that needs most."""
    return 4 * shape[0] * shape[1] * (filters + 4 * size * size * shape[2] + 1000)


def in_batches(work: Callable[[slice], Result], images: Array, most: int) -> list[Result]:
    """On all cores, with at most `most` images under way."""
    threads = max(1, min(thread_count(), most, len(images)))
    step = max(1, min(_POSITIONS_PER_COMPILED_BATCH // math.prod(images.shape[1:3]), most // threads))
    if threads == 1 or step >= len(images):
        return list(map(work, spans(len(images), step)))
    results: list[Result] = []
    with on_one_blas_thread(True):
        run_all(work, spans(len(images), step), threads=threads, finished=results.append)
    return results


def scaled(x: Array, arrays: Mapping[str, Array]) -> Array:
    with np.errstate(over="ignore"):
        return np.array((x - arrays["mean"]) / arrays["spread"], np.float32, order="C")


def patch_features(key: str, arrays: Mapping[str, Array], depth: int, x: Array, memory: int) -> Array:
    """`key` identifies the arrays. Their layers are numbered through one branch after the other."""
    count = sum(name.endswith(".whitening") for name in arrays)
    filters = 2 * max(arrays[f"{number}.even_filters"].shape[1] for number in range(count))
    size = max(max(arrays[f"{number}.whitening"].shape[:2]) for number in range(0, count, depth))
    remedy = "That is their share of the memory. Allow more, or use smaller images or fewer filters."
    require(needed := image_bytes(x.shape[1:], filters, size), memory, "The features of one image", remedy)

    def run(x: Array, device: str) -> Array:
        def placed(values: Array) -> Any:
            return values if device == "cpu" else torch.from_numpy(values).to(device)

        own = {name: placed(value) for name, value in arrays.items()}
        layers = [PatchLayer.of(own, number) for number in range(count)]

        @np.errstate(all="ignore")
        def fill(rows: slice) -> None:
            pixels, parts = placed(scaled(x[rows], arrays)), []
            following: list[Any] = []
            for layer in layers:
                features, *following = layer(*following or [pixels])
                parts.append(features)
            chosen = (_joined(parts)[:, own["columns"]] - own["centre"]) * own["gains"]
            result[rows] = chosen if device == "cpu" else chosen.cpu().numpy()

        result = np.empty((len(x), len(arrays["columns"])), np.float32)
        if device == "cpu":
            in_batches(fill, x, memory // needed)
        else:
            for rows in spans(len(x), batch_size(x.shape[1:]) * BATCH_GROWTH.get(device, 1)):
                fill(rows)
        return result

    result = on_best_device(key, run, x)
    if not np.isfinite(result).all():
        raise WidelimitError("The features overflow float32. Scale these images as the training images were.")
    if (steps := arrays.get("steps")) is not None:
        np.rint(np.divide(result, steps, out=result), out=result).clip(-LARGEST_CODE, LARGEST_CODE, out=result)
        result *= steps
    return result
