"""Learning patch layers from images, with no labels and no gradients. The settings were chosen on validation images."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import require
from widelimit._util.pytorch import Tensor, functional, torch
from widelimit.features.patch_layers import PatchLayer, batch_size, scaled, working_bytes


class _Settings(NamedTuple):
    whitening_floor: float  # as a share of the mean variance
    softness: float
    threshold: float
    flattening: float  # a feature is divided by this power of its variance
    share: float  # of the features' variance


_FIRST = _Settings(whitening_floor=0.005, softness=0.2, threshold=0.15, flattening=0.15, share=1.0)
_LATER = _Settings(whitening_floor=0.1, softness=0.05, threshold=0.1, flattening=0.05, share=0.7)
_PATCHES = 100_000
_MOST_DIRECTIONS = 192
_CLUSTERING_STEPS = 5
_GRID = 4  # cells on a side, for the features
_POSITIONS_PER_CELL = 2.8  # for the next layer
_CHANNELS_PASSED_ON = 96
_FEATURES_PER_CHANNEL = 8


def _channels(count: int) -> int:
    return max(2, count // _FEATURES_PER_CHANNEL)


def learning_bytes(shape: tuple[int, ...], filters: Sequence[int], sizes: Sequence[int], count: int) -> int:
    images, pixels = shape[0], math.prod(shape[1:3])
    per_image = pixels * (4 * shape[3] + 30) + 4 * len(filters) * _GRID**2 * _channels(count)
    positions = pixels / _POSITIONS_PER_CELL ** (2 * np.arange(len(sizes)))
    patch_values = np.square(sizes) * np.r_[shape[3], np.minimum(filters[:-1], _CHANNELS_PASSED_ON)]
    sample_values = np.max(np.minimum(_PATCHES, images * positions) * patch_values)
    needed = 4 * (images * per_image + 4 * sample_values) + 64 * patch_values.max() ** 2 + 24 * max(filters) ** 2
    return math.ceil(needed) + working_bytes(shape[1:], max(filters), sizes[0])


@torch.inference_mode()
@torch.autocast("cpu", enabled=False)
def learn(
    x: Array, filters: Sequence[int], sizes: Sequence[int], count: int, seed: int, memory: int
) -> dict[str, Array]:
    needed, channels = learning_bytes(x.shape, filters, sizes, count), _channels(count)
    require(needed, memory, "Learning the filters", "Allow more memory, or use smaller images or fewer filters.")
    if x.min() == x.max():
        raise WidelimitError("Every pixel of these images has the same value, so they have no patches to learn.")
    if not 1e-100 < float(x.max()) - float(x.min()) < 1e100:
        raise WidelimitError("The range of these pixels must be between 1e-100 and 1e100. Scale them.")

    arrays = {
        "mean": np.array([x.mean(dtype=float)]),
        "spread": np.array([x.std(dtype=float)]),
        "shape": np.array(x.shape[1:]),
    }
    rng, images, odd_channels = (
        np.random.default_rng(seed),
        scaled(x, arrays),
        torch.zeros(x.shape[3], dtype=torch.bool),
    )
    summaries = []
    for number, (width, size) in enumerate(zip(filters, sizes, strict=True)):
        settings = _LATER if number else _FIRST
        layer = _filters(images, odd_channels, size, width // 2, settings, rng)
        _choose_channels(layer, images, [channels, _CHANNELS_PASSED_ON][: 1 + (number + 1 < len(filters))])
        features, *following = map(torch.cat, zip(*map(layer, images.split(batch_size(images.shape[1:]))), strict=True))
        summaries.append(_summary(features, layer.odd_features(), settings))
        arrays |= layer.arrays(number)
        if following:
            images = following[0]
            odd_channels = torch.arange(images.shape[3]) >= layer.even_channels[1].shape[1]

    odd, centre, gains, variances = map(torch.cat, zip(*summaries, strict=True))
    kept = variances.argsort(descending=True, stable=True)[:count].sort()[0]
    kept = torch.cat([kept[~odd[kept]], kept[odd[kept]]])
    gains /= variances[kept].sum().sqrt()
    chosen = {"columns": kept, "centre": centre[kept], "gains": gains[kept], "odd_from": (~odd[kept]).sum()[None]}
    return arrays | {name: value.numpy() for name, value in chosen.items()}


def _filters(
    images: Tensor, odd_channels: Tensor, size: int, pairs: int, settings: _Settings, rng: np.random.Generator
) -> PatchLayer:
    shape = min(size, images.shape[1]), min(size, images.shape[2]), images.shape[3]
    windows = images.unfold(1, shape[0], 1).unfold(2, shape[1], 1)
    places = rng.permutation(math.prod(windows.shape[:3]))[:_PATCHES]
    picked = windows[tuple(map(torch.from_numpy, np.unravel_index(places, windows.shape[:3])))]
    sample = picked.permute(0, 2, 3, 1).flatten(1)
    signs, values = 1 - 2 * odd_channels.double(), sample.shape[1]
    mirror = (torch.eye(values, dtype=torch.float64).view(values, *shape).flip(2) * signs).flatten(1)

    mean = sample.mean(0, dtype=torch.float64) @ (torch.eye(values) + mirror) / 2
    sample -= mean
    moments = (sample.T @ sample).double() / len(sample)
    # Each half of the space is whitened on its own, which amounts to adding every patch's mirror to the sample.
    sides, basis = torch.linalg.eigh(mirror)
    halves = [basis[:, sides > 0], basis[:, sides < 0]]
    spectra = _strongest([half.T @ moments @ half for half in halves], _MOST_DIRECTIONS)
    floor = settings.whitening_floor * moments.trace() / values + 1e-12
    parts = [half @ axes / (variances + floor).sqrt() for half, (variances, axes) in zip(halves, spectra, strict=True)]
    whitening = torch.cat(parts, 1).float()
    whitening /= (sample @ whitening).square().sum(1).mean().sqrt().clamp(min=1e-3)

    split = parts[0].shape[1]
    centres = _clustered(sample @ whitening, split, pairs, rng).T
    down, across = (
        [_windows(n, min(n, _GRID), 0.55), _windows(n, math.ceil(n / _POSITIONS_PER_CELL - 1e-9), 0.6)]
        for n in windows.shape[1:3]
    )
    softness, threshold = torch.tensor([[settings.softness], [settings.threshold]])
    shift = mean.float() @ whitening
    return PatchLayer(
        whitening.view(*shape, -1),
        shift,
        softness,
        threshold,
        centres[:split].contiguous(),
        centres[split:].contiguous(),
        down,
        across,
        [],
        [],
    )


def _strongest(moments: list[Tensor], count: int) -> list[tuple[Tensor, Tensor]]:
    """The `count` principal variances and axes of an even and an odd half together."""
    spectra = [torch.linalg.eigh(part) for part in moments]
    order = torch.cat([values for values, _ in spectra]).argsort(descending=True, stable=True)
    keep = (order.argsort() < count).split([len(part) for part in moments])
    return [(values[at].clamp(min=0), vectors[:, at]) for (values, vectors), at in zip(spectra, keep, strict=True)]


def _clustered(white: Tensor, split: int, count: int, rng: np.random.Generator) -> Tensor:
    """Spherical k-means from random patches. A patch joins a centre as it is or mirrored, whichever is closer."""
    weights = white.norm(dim=1).double().numpy() + 1e-9
    chosen = rng.choice(len(white), count, replace=count > len(white), p=weights / weights.sum())
    centres = functional.normalize(white[chosen], dim=1)
    for _ in range(_CLUSTERING_STEPS):
        sums = centres / 2
        for part in white.split(256):
            signed = part[:, split:] @ centres[:, split:].T
            nearest = signed.abs().addmm_(part[:, :split], centres[:, :split].T).max(1)[1]
            sums.index_add_(
                0, nearest, torch.cat([part[:, :split], part[:, split:] * signed.gather(1, nearest[:, None]).sign()], 1)
            )
        centres = functional.normalize(sums, dim=1)
    return centres


def _windows(positions: int, cells: int, blur: float) -> Tensor:
    """Gaussian windows, whose deviation is `blur` cells."""
    distances = (torch.arange(positions) + 0.5) * cells / positions - (torch.arange(cells)[:, None] + 0.5)
    weights = torch.exp(-0.5 * (distances / blur) ** 2)
    weights *= weights > 1e-6  # their products would be subnormal numbers, which are very slow
    return weights / weights.sum(1).mean()


def _choose_channels(layer: PatchLayer, images: Tensor, counts: list[int]) -> None:
    """Principal components of the pooled responses."""
    del layer.down[len(counts) :], layer.across[len(counts) :]
    pairs, step = layer.even_filters.shape[1], batch_size(images.shape[1:])
    sums, moments, seen = torch.zeros(len(counts), pairs), torch.zeros(len(counts), 2, pairs, pairs), [0] * len(counts)
    for rows in spans(len(images), 16 * step):
        batches = zip(*map(layer.pooled, images[rows].split(step)), strict=True)
        for at, responses in enumerate(batches):
            if seen[at] < 30 * max(counts):
                even, odd = (torch.cat(part).flatten(0, 2) for part in zip(*responses, strict=True))
                sums[at] += even.sum(0)
                moments[at, 0].addmm_(even.T, even)
                moments[at, 1].addmm_(odd.T, odd)
                seen[at] += len(even)
    for total, (even, odd), rows_seen, count in zip(sums, moments, seen, counts, strict=True):
        (_, even_axes), (_, odd_axes) = _strongest(
            [even.double() - torch.outer(total, total) / rows_seen, odd.double()], count
        )
        layer.even_channels.append(even_axes.float().contiguous())
        layer.odd_channels.append(odd_axes.float().contiguous())


def _summary(features: Tensor, odd: Tensor, settings: _Settings) -> tuple[Tensor, ...]:
    """For each feature: whether it is odd, its centre, its gain, and its variance after that gain."""
    centre = features.mean(0) * ~odd
    variances = features.sub_(centre).square_().mean(0)
    gains = (variances + 1e-4 * variances.mean() + 1e-12) ** -settings.flattening
    gains *= (settings.share / (variances * gains**2).sum().clamp(min=1e-12)).sqrt()
    return odd, centre, gains, variances * gains**2 + 1e-20
