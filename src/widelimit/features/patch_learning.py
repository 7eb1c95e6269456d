"""Learning patch layers from images, with no labels and no gradients.

Clustering magnifies any change of rounding. So the order of the arithmetic here decides the numbers of a given seed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import require
from widelimit._util.pytorch import Tensor, functional, torch
from widelimit.features.patch_jitter import jittered
from widelimit.features.patch_layers import PatchLayer, batch_size, image_bytes, in_batches, scaled, with_margin
from widelimit.features.patch_settings import LayerSettings

Stacks = Sequence[Sequence[LayerSettings]]
_PATCHES = 100_000
_CLUSTERING_STEPS = 5
_ROWS_PER_CHANNEL = 30  # of responses, for their principal components
_BATCHES_AT_A_TIME = 16
_STEPS_PER_DEVIATION = 8  # of a rounded feature, or up to twice as many


def _images_at_a_time(shape: tuple[int, ...]) -> int:
    return _BATCHES_AT_A_TIME * batch_size(shape)


def learning_bytes(shape: tuple[int, ...], stacks: Stacks) -> int:
    images, needed, learned = shape[0], 0.0, 0
    for stack in stacks:
        positions, channels = float(math.prod(shape[1:3])), shape[3]
        for layer in stack:
            values, passed = layer.size**2 * channels, min(layer.filters, layer.channels_passed_on)
            copies, cells = 1 + bool(layer.tolerances), positions / layer.positions_per_cell**2
            maps = copies * (math.prod(shape[1:]) + positions * channels + 2 * cells * passed)
            sample = 4 * min(_PATCHES, images * positions) * values
            features = 2 * images * layer.grid**2 * min(layer.most_channels, layer.filters)
            work = min(images, _images_at_a_time(shape[1:])) * image_bytes(shape[1:], layer.filters, stack[0].size)
            moments = 64 * values**2 + copies * 16 * layer.filters**2
            needed = max(needed, 4 * (images * maps + max(sample, features)) + moments + work)
            learned += 2 * layer.filters * (layer.most_directions + layer.most_channels + passed)
            positions, channels = cells, passed
    return math.ceil(needed) + learned


@torch.inference_mode()
@torch.autocast("cpu", enabled=False)
def learn(x: Array, stacks: Stacks, count: int, rounded: bool, seed: int, memory: int) -> dict[str, Array]:
    remedy = "Allow more memory, or use smaller images or fewer filters."
    require(learning_bytes(x.shape, stacks), memory, "Learning the filters", remedy)
    if x.min() == x.max():
        raise WidelimitError("Every pixel of these images has the same value, so they have no patches to learn.")
    if not 1e-100 < float(x.max()) - float(x.min()) < 1e100:
        raise WidelimitError("The range of these pixels must be between 1e-100 and 1e100. Scale them.")

    arrays = {
        "mean": np.array([x.mean(dtype=float)]),
        "spread": np.array([x.std(dtype=float)]),
        "shape": np.array(x.shape[1:]),
    }
    rng, pixels = np.random.default_rng(seed), torch.from_numpy(scaled(x, arrays))
    summaries: list[tuple[Tensor, ...]] = []
    for stack in stacks:
        copies = [pixels, jittered(pixels, rng)] if stack[0].tolerances else [pixels]
        odd_channels = torch.zeros(x.shape[3], dtype=torch.bool)
        for settings in stack:
            layer = _filters(copies[0], odd_channels, settings, rng)
            last = settings is stack[-1]
            _choose_channels(layer, copies, [settings.most_channels, settings.channels_passed_on][: 2 - last], settings)
            features, *following = _outputs(layer, copies[0], settings)
            arrays |= layer.arrays(len(summaries))
            summaries.append(_summary(features, torch.from_numpy(layer.odd_features()), settings))
            if following:
                copies = [*following, *(_outputs(layer, other, settings)[1] for other in copies[1:])]
                odd_channels = torch.arange(copies[0].shape[3]) >= layer.even_channels[1].shape[1]

    odd, centre, gains, variances = map(torch.cat, zip(*summaries, strict=True))
    kept = variances.argsort(descending=True, stable=True)[:count].sort()[0]
    kept = torch.cat([kept[~odd[kept]], kept[odd[kept]]])
    gains /= (total := variances[kept].sum()).sqrt()
    chosen = {"columns": kept, "centre": centre[kept], "gains": gains[kept], "odd_from": (~odd[kept]).sum()[None]}
    if rounded:  # to multiples of a power of two, which are exact
        chosen["steps"] = ((variances[kept] / total).sqrt() / _STEPS_PER_DEVIATION).log2().floor().exp2()
    return arrays | {name: value.numpy() for name, value in chosen.items()}


def _outputs(
    layer: PatchLayer, images: Tensor, settings: LayerSettings, method: Callable[..., list[Any]] = PatchLayer.__call__
) -> list[Tensor]:
    """Those of a method of the layer, for all the images."""
    if not settings.compiled:
        batches = [method(layer, part) for part in images.split(batch_size(images.shape[1:]))]
        return list(map(torch.cat, zip(*batches, strict=True)))
    own, x = PatchLayer.of(layer.arrays(0), 0), images.numpy()
    batches = in_batches(lambda rows: method(own, x[rows]), x, _images_at_a_time(x.shape[1:]))
    return [torch.from_numpy(np.concatenate(parts)) for parts in zip(*batches, strict=True)]


def _filters(images: Tensor, odd_channels: Tensor, settings: LayerSettings, rng: np.random.Generator) -> PatchLayer:
    mix = _colour_mix(images.shape[3], settings.colour)
    images = with_margin(images if settings.colour == 1 else images @ mix, settings.margin)
    shape = min(settings.size, images.shape[1]), min(settings.size, images.shape[2]), images.shape[3]
    windows = images.unfold(1, shape[0], 1).unfold(2, shape[1], 1)
    places = rng.permutation(math.prod(windows.shape[:3]))[:_PATCHES]
    picked = windows[tuple(map(torch.from_numpy, np.unravel_index(places, windows.shape[:3])))]
    sample = picked.permute(0, 2, 3, 1).flatten(1)
    signs, values = 1 - 2 * odd_channels[: shape[2]].double(), sample.shape[1]
    mirror = (torch.eye(values, dtype=torch.float64).view(values, *shape).flip(2) * signs).flatten(1)

    mean = sample.mean(0, dtype=torch.float64) @ (torch.eye(values) + mirror) / 2
    sample -= mean
    moments = (sample.T @ sample).double() / len(sample)
    # Each half of the space is whitened on its own, which amounts to adding every patch's mirror to the sample.
    sides, basis = torch.linalg.eigh(mirror)
    halves = [basis[:, sides > 0], basis[:, sides < 0]]
    spectra = _strongest([half.T @ moments @ half for half in halves], settings.most_directions)
    floor = settings.whitening_floor * moments.trace() / values + 1e-12
    units = ((variances + floor) ** settings.whitening_power for variances, _ in spectra)
    parts = [half @ axes / unit for half, (_, axes), unit in zip(halves, spectra, units, strict=True)]
    whitening = torch.cat(parts, 1).float()
    by_place = whitening.view(-1, shape[2], whitening.shape[1])
    by_place -= (1 - settings.brightness) * by_place.mean(0)
    whitening /= (sample @ whitening).square().sum(1).mean().sqrt().clamp(min=1e-3)

    split = parts[0].shape[1]
    centres = _clustered(sample @ whitening, split, settings.filters // 2, settings.signless, rng).T
    down, across = (
        [_windows(n, min(n, settings.grid), 0.55), _windows(n, math.ceil(n / settings.positions_per_cell - 1e-9), 0.6)]
        for n in windows.shape[1:3]
    )
    softness, threshold = torch.tensor([[settings.softness], [settings.threshold]])
    shift = mean.float() @ whitening
    return PatchLayer(
        mix @ whitening.view(*shape, -1),
        shift,
        softness,
        threshold,
        centres[:split].contiguous(),
        centres[split:].contiguous(),
        down,
        across,
        [],
        [],
        *([torch.tensor([int(value)])] if value else [] for value in (settings.margin, settings.signless)),
    )


def _colour_mix(channels: int, colour: float) -> Tensor:
    """From an image's channels to those that a layer sees. With no colour, one is left."""
    return (colour * torch.eye(channels) + (1 - colour) / channels)[:, : channels if colour else 1]


def _strongest(moments: list[Tensor], count: int) -> list[tuple[Tensor, Tensor]]:
    """The `count` principal variances and axes of an even and an odd half together."""
    spectra = [torch.linalg.eigh(part) for part in moments]
    order = torch.cat([values for values, _ in spectra]).argsort(descending=True, stable=True)
    keep = (order.argsort() < count).split([len(part) for part in moments])
    return [(values[at].clamp(min=0), vectors[:, at]) for (values, vectors), at in zip(spectra, keep, strict=True)]


def _clustered(white: Tensor, split: int, count: int, signless: bool, rng: np.random.Generator) -> Tensor:
    """Spherical k-means from random patches. A patch joins a centre as it is or mirrored, whichever is closer."""
    weights = white.norm(dim=1).double().numpy() + 1e-9
    chosen = rng.choice(len(white), count, replace=count > len(white), p=weights / weights.sum())
    centres = functional.normalize(white[chosen], dim=1)
    for _ in range(_CLUSTERING_STEPS):
        sums = centres / 2
        for part in white.split(256):
            signed = part[:, split:] @ centres[:, split:].T
            closeness, even = signed.abs(), part[:, :split]
            if signless:
                shared = even @ centres[:, :split].T
                nearest = torch.from_numpy(closeness.add_(shared.abs()).numpy().argmax(1))
                even = even * shared.gather(1, nearest[:, None]).sign()
            else:  # NumPy's argmax is several times faster
                nearest = torch.from_numpy(closeness.addmm_(even, centres[:, :split].T).numpy().argmax(1))
            sums.index_add_(
                0, nearest, torch.cat([even, part[:, split:] * signed.gather(1, nearest[:, None]).sign()], 1)
            )
        centres = functional.normalize(sums, dim=1)
    return centres


def _windows(positions: int, cells: int, blur: float) -> Tensor:
    """Gaussian windows, whose deviation is `blur` cells."""
    distances = (torch.arange(positions) + 0.5) * cells / positions - (torch.arange(cells)[:, None] + 0.5)
    weights = torch.exp(-0.5 * (distances / blur) ** 2)
    weights *= weights > 1e-6  # their products would be subnormal numbers, which are very slow
    return weights / weights.sum(1).mean()


def _choose_channels(layer: PatchLayer, copies: list[Tensor], counts: list[int], settings: LayerSettings) -> None:
    """Principal components of the pooled responses: with a jittered copy, against the changes that jitter makes."""
    del layer.down[len(counts) :], layer.across[len(counts) :]
    pairs, seen = layer.even_filters.shape[1], [0] * len(counts)
    sums, moments = torch.zeros(len(counts), pairs), torch.zeros(len(counts), 2 * len(copies), pairs, pairs)
    for rows in spans(len(copies[0]), _images_at_a_time(copies[0].shape[1:])):
        if not (wanted := [at for at, taken in enumerate(seen) if taken < _ROWS_PER_CHANNEL * max(counts)]):
            break
        responses = [_outputs(layer, images[rows], settings, PatchLayer.pooled) for images in copies]
        for at in wanted:
            halves = [half.flatten(0, 2) for pooled in responses for half in pooled[2 * at : 2 * at + 2]]
            halves[2:] = map(torch.sub, halves[2:], halves)
            for total, half in zip(moments[at], halves, strict=True):
                total.addmm_(half.T, half)
            sums[at] += halves[0].sum(0)
            seen[at] += len(halves[0])
    for at, (total, (even, odd, *changes), count) in enumerate(zip(sums, moments, counts, strict=True)):
        halves = [even.double() - torch.outer(total, total) / seen[at], odd.double()]
        even_axes, odd_axes = (
            _steadiest(halves, changes, settings.tolerances[at], count)
            if changes
            else (axes for _, axes in _strongest(halves, count))
        )
        layer.even_channels.append(even_axes.float().contiguous())
        layer.odd_channels.append(odd_axes.float().contiguous())


def _steadiest(moments: list[Tensor], changes: list[Tensor], tolerance: float, count: int) -> list[Tensor]:
    """Principal axes of the two halves, where a direction's unit grows with its changes."""
    unit = tolerance * torch.cat([change.diagonal() for change in changes]).mean() + 1e-20
    roots = [torch.linalg.cholesky(torch.eye(len(change)) + change.double() / unit) for change in changes]
    solve = partial(torch.linalg.solve_triangular, upper=False)
    spectra = _strongest(
        [solve(root, solve(root, half).T).float() for root, half in zip(roots, moments, strict=True)], count
    )
    return [solve(root.T, axes.double(), upper=True) for root, (_, axes) in zip(roots, spectra, strict=True)]


def _summary(features: Tensor, odd: Tensor, settings: LayerSettings) -> tuple[Tensor, ...]:
    """For each feature: whether it is odd, its centre, its gain, and its variance after that gain."""
    centre = features.mean(0) * ~odd
    variances = features.sub_(centre).square_().mean(0)
    gains = (variances + 1e-4 * variances.mean() + 1e-12) ** -settings.flattening
    gains *= (settings.share / (variances * gains**2).sum().clamp(min=1e-12)).sqrt()
    return odd, centre, gains, variances * gains**2 + 1e-20
