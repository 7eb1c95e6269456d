"""The settings of each patch layer. They were chosen on CIFAR-10's training images alone."""

from collections.abc import Sequence
from typing import NamedTuple


class LayerSettings(NamedTuple):
    whitening_floor: float  # as a share of the mean variance
    softness: float
    threshold: float
    flattening: float  # a feature is divided by this power of its variance
    share: float  # of the features' variance
    filters: int = 0
    size: int = 5
    whitening_power: float = 0.5  # of the variances
    most_directions: int = 192
    grid: int = 4  # cells on a side, for the features
    positions_per_cell: float = 2.8  # for the next layer
    most_channels: int = 0  # for the features
    channels_passed_on: int = 96
    # A direction shrinks if jitter moves it this many times the mean. One is for the features, one for the next layer.
    tolerances: tuple[float, ...] = ()
    colour: float = 1  # the gain of the channels' differences from their mean, before whitening
    brightness: float = 1  # the gain of a patch's mean, after it
    signless: bool = False  # a patch counts as its negative does
    margin: int = 0  # pixels of the edge that are repeated around the image
    compiled: bool = False  # while it learns; that is faster, but rounds otherwise and so gives a seed other filters


_FIRST = LayerSettings(whitening_floor=0.005, softness=0.2, threshold=0.15, flattening=0.15, share=1.0)
_LATER = LayerSettings(whitening_floor=0.1, softness=0.05, threshold=0.1, flattening=0.05, share=0.7)
_FEATURES_PER_CHANNEL, _FEATURES_PER_CHANNEL_OF_A_BRANCH = 8, 12

_STEM = _FIRST._replace(
    size=3, margin=1, threshold=0.22, share=0.2, channels_passed_on=128, tolerances=(10, 1), compiled=True
)
_GREY = _STEM._replace(colour=0, brightness=0)
_STEMS = (
    _GREY,
    _GREY._replace(signless=True),
    _GREY._replace(signless=True, size=5),
    _STEM._replace(colour=0.2, brightness=0.3, whitening_floor=0.02),
    _STEM._replace(colour=4, brightness=0.5, whitening_floor=0.1),
    _STEM._replace(size=2, margin=0),
)
_SECOND = _LATER._replace(
    threshold=0.05,
    flattening=0.15,
    share=1.0,
    whitening_power=0.4,
    most_directions=256,
    positions_per_cell=2.0,
    channels_passed_on=192,
    tolerances=(5, 0.3),
    compiled=True,
)
_THIRD = _SECOND._replace(whitening_power=0.3, grid=3, share=0.8)


def stacks(filters: Sequence[int], sizes: Sequence[int], count: int, branches: bool) -> list[list[LayerSettings]]:
    """The layers of each branch, or of the only one, for `count` features."""
    if not branches:
        kinds, channels = [[_FIRST, *[_LATER] * len(filters)]], count // _FEATURES_PER_CHANNEL
    else:
        kinds = [[stem, _SECOND, *[_THIRD] * len(filters)] for stem in _STEMS]
        channels = count // _FEATURES_PER_CHANNEL_OF_A_BRANCH
    return [
        [
            kind._replace(
                filters=width,
                size=min(size, kind.size) if kind in _STEMS else size,
                # A branch's weakest channels would never be among the features.
                most_channels=max(2, min(channels, width // 4 if branches else channels)),
            )
            for kind, width, size in zip(stack, filters, sizes, strict=False)
        ]
        for stack in kinds
    ]
