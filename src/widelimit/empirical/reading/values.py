"""A tensor of the module, and where each of its entries lies in the network's own order."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from widelimit.empirical.reading.flows import Flow
from widelimit.networks.pools import Flatten

Ends = tuple[int, int]  # of one axis: before and after


@dataclass(frozen=True, eq=False)
class Value:
    """`places` is shaped like the tensor, and holds each entry's index in a flattened (samples, *positions, channels).

    So PyTorch itself follows any view, permutation or index, by running it on `places`.
    """

    flow: Flow
    places: Tensor
    wrapped: tuple[Ends, ...] = ()  # a circular padding, which waits for its convolution

    @classmethod
    def in_order(cls, flow: Flow, samples: int, channel_axis: int = 1) -> Self:
        shape = samples, *flow.signal.shape
        return cls(flow, torch.arange(math.prod(shape)).view(shape).movedim(-1, channel_axis))

    @property
    def spatial(self) -> tuple[int, ...]:
        return self.flow.signal.spatial

    @property
    def channels(self) -> int:
        return self.flow.signal.channels

    @property
    def sites(self) -> Tensor:
        """Each entry's sample and position, as one number."""
        return self.places // self.channels

    @property
    def is_image(self) -> bool:
        """Whether it is (samples, channels, *positions), as a convolution takes it. The channels' order is free."""
        sites = self.sites
        if sites.shape[1:] != (self.channels, *self.spatial):
            return False
        return bool((sites == torch.arange(sites[:, 0].numel()).view(sites[:, :1].shape)).all())

    def on(self, flow: Flow) -> Self:
        return replace(self, flow=flow)

    def flattened(self) -> Self:
        return self.on(self.flow.then(Flatten())) if self.spatial else self

    def coordinates(self, places: Tensor | None = None) -> list[Tensor]:
        """The sample, each axis of the position, and the channel."""
        places, shape = self.places if places is None else places, self.flow.signal.shape
        inner = [places // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape)]
        return [places // math.prod(shape), *inner]

    def axes_along(self, dims: list[int]) -> set[int] | None:
        """Those of `coordinates` that these dims of the tensor span. None if they hold only a part of one."""
        lengths = self.places.numel() // math.prod(self.flow.signal.shape), *self.flow.signal.shape
        axes = {axis for axis, at in enumerate(self.coordinates()) if (at.amin(dims) != at.amax(dims)).any()}
        whole = math.prod(lengths[axis] for axis in axes) == math.prod(self.places.shape[dim] for dim in dims)
        return axes if whole else None

    def has_channels_on(self, *dims: int) -> bool:
        sites = self.sites
        complete = math.prod(sites.shape[dim] for dim in dims) == self.channels
        return complete and torch.equal(sites.amin(dims), sites.amax(dims))

    def as_vectors(self, dim: int) -> Self | None:
        """With exactly the channels on `dim`. If a whole sample lies there, that takes a Flatten."""
        value = self.flattened() if self.places.ndim == 2 and len(self.places) == self.samples else self
        return next((one for one in (value, self) if one.has_channels_on(dim)), None)

    @property
    def samples(self) -> int:
        return self.places.numel() // math.prod(self.flow.signal.shape)

    def with_channels(self, flow: Flow, dim: int) -> Self:
        """For a flow of the same positions, whose channels take the place of those on `dim`."""
        width = flow.signal.channels
        first = self.sites.narrow(dim, 0, 1).movedim(dim, -1) * width
        return type(self)(flow, (first + torch.arange(width)).movedim(-1, dim))


def renumbered(places: Tensor) -> Tensor:
    """From 0 and without gaps, in the same order."""
    return places.unique(return_inverse=True)[1]
