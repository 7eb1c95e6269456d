"""PyTorch's Datasets and DataLoaders, as samples that are read when they are used."""

import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit._util.rows import ModuleRows, Picks
from widelimit.empirical.batches import Batch
from widelimit.empirical.bundle import Bundle

Arrange: TypeAlias = Callable[[Any], object]  # from a batch, as it was collated, to a module's inputs

_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler)
_READ_TWICE = 16  # samples, so that even a coin's toss shows


@dataclass(frozen=True, eq=False)
class Items(ModuleRows):
    """Each is a batch of one, so none is padded. As in an array, a slice is a view, and other picks are copies."""

    read: Callable[[int], Batch]
    numbers: Array

    @classmethod
    def held(cls, samples: Sequence[Batch]) -> Self:
        return cls(list(samples).__getitem__, np.arange(len(samples)))

    @classmethod
    @torch.random.fork_rng(devices=[])  # a loader draws from the user's generator
    def of(cls, name: str, source: Any, arrange: Arrange) -> "Items":
        """From a Dataset or a DataLoader. One that only shuffles gives its samples in their own order."""
        loader = source if isinstance(source, data.DataLoader) else data.DataLoader(source)
        collate: Callable[[Any], object] = loader.collate_fn
        if loader.batch_sampler is not None:  # or else the Dataset makes the batches
            collate = _alone if collate is data.default_collate else _Collated(collate)

        def streamed(items: Iterable[object], most: int | None = None) -> Items:
            batches = (Batch.of(name, arrange(collate(item))) for item in items)
            return cls.held(list(islice((one.only(row).copy() for one in batches for row in range(len(one))), most)))

        if isinstance(dataset := loader.dataset, data.IterableDataset):
            whole, again = streamed(dataset), streamed(dataset, _READ_TWICE)  # a stream may end for good
        elif (order := _order(name, loader))[1] or loader.batch_sampler is not None:
            whole = cls(_Reader(name, dataset, collate, arrange, order[1]), np.array(order[0], int))
            again = whole[:_READ_TWICE]
        else:
            whole, again = (streamed(map(dataset.__getitem__, order[0]), most) for most in (None, _READ_TWICE))
        if not len(whole):
            raise WidelimitError(f"{name} is empty. Pass at least one sample.")
        if list(whole[: len(again)].contents()) != list(again.contents()):
            raise WidelimitError(
                f"{name} gives other samples each time that it is read, as with random augmentation or a shuffled "
                "stream. Use the transforms of evaluation, and a fixed order."
            )
        return whole

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def plain(self) -> Self:
        return self

    @cached_property
    def _first(self) -> Bundle:
        return Bundle(self.read(int(self.numbers[0])))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self._first.size

    @property
    def nbytes(self) -> int:
        return len(self) * self._first.nbytes

    def samples(self) -> Iterator[Batch]:
        return map(self.read, self.numbers.tolist())

    def contents(self) -> Iterator[bytes]:
        for sample in self.samples():
            yield repr(sample.outline).encode() + next(Bundle(sample).contents())

    def groups(self) -> Iterator[tuple[Picks, Any]]:
        alike: dict[str, dict[int, Batch]] = defaultdict(dict)
        for row, sample in enumerate(self.samples()):
            alike[repr(sample.outline)][row] = sample
        for group in alike.values():
            parts = zip(*(sample.arrays for sample in group.values()), strict=True)
            arrays = [torch.cat(part) if isinstance(part[0], Tensor) else np.concatenate(part) for part in parts]
            yield list(group), next(iter(group.values())).filled(arrays)

    def _picked(self, rows: Picks) -> Self:
        view = replace(self, numbers=self.numbers[rows])
        return view if isinstance(rows, slice) else self.held([sample.copy() for sample in view.samples()])


@dataclass(frozen=True)
class _Reader:
    name: str
    dataset: Any
    collate: Callable[[Any], object]
    arrange: Arrange
    in_lists: bool  # the Dataset takes a list of numbers

    def __call__(self, number: int) -> Batch:
        item = self.dataset[[number] if self.in_lists else number]
        batch = Batch.of(f"Sample {number} of {self.name}", self.arrange(self.collate(item)))
        if len(batch) != 1:
            raise WidelimitError(f"The collate_fn of {self.name} must put the samples on the first axis.")
        return batch


@dataclass(frozen=True)
class _Collated:
    collate: Callable[[list[Any]], object]

    def __call__(self, item: object) -> object:
        return self.collate([item])


def _alone(item: Any) -> object:
    """PyTorch's own function would make a list of tokens into a list of batches."""
    if isinstance(item, Mapping):
        return {key: _alone(part) for key, part in item.items()}
    if isinstance(item, tuple) or (isinstance(item, list) and not _is_array(item)):
        return tuple(map(_alone, item))
    if item is None or isinstance(item, str):
        return item
    return (item if isinstance(item, Tensor) else np.asarray(item))[None]


def _is_array(item: list[Any]) -> bool:
    return any(all(isinstance(part, kind) for part in item) for kind in (numbers.Number, list))


def _order(name: str, loader: Any) -> tuple[list[int], bool]:
    """The numbers of a loader's items, and whether it asks its Dataset for several at once."""
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = outer.sampler if isinstance(outer, data.BatchSampler) else outer  # which may drop its last batch
    draws = list(sampler), list(sampler)
    first, second = ([int(number) for drawn in epoch for number in np.ravel(drawn)] for epoch in draws)
    shuffles = first != second or isinstance(sampler, _SHUFFLING) or getattr(sampler, "shuffle", None) is True
    if shuffles and sorted(first) != sorted(second):
        raise WidelimitError(f"{name} draws other samples in each epoch. Pass its dataset instead.")
    in_lists = sampler is not outer or any(np.ndim(drawn) for drawn in draws[0][:1])
    return sorted(first) if shuffles else first, in_lists and loader.batch_sampler is None
