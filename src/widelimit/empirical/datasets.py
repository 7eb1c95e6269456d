"""PyTorch's Datasets and DataLoaders, as samples that are read when they are used."""

import inspect
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit._util.rows import ModuleRows, Picks
from widelimit.empirical.batches import Batch
from widelimit.empirical.bundle import Bundle

Arrange: TypeAlias = Callable[[Any], object]  # from a batch, as it was collated, to a module's inputs

_LABEL_KEYS = ("labels", "label")
_MOST_PARTS = 64  # of a tuple that is spread over the arguments of `forward`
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
    def of(cls, name: str, source: Any, arrange: Arrange) -> Self:
        """From a Dataset or a DataLoader. One that only shuffles gives its samples in their own order."""
        loader = source if isinstance(source, data.DataLoader) else data.DataLoader(source)
        collate = _alone if loader.collate_fn is data.default_collate else _Collated(loader.collate_fn)
        if loader.batch_sampler is None:  # the Dataset makes the batches
            batches = (Batch.of(name, arrange(batch)) for batch in loader)
            items = cls.held([batch.only(row) for batch in batches for row in range(len(batch))])
        elif isinstance(loader.dataset, data.IterableDataset):
            items = cls.held([Batch.of(name, arrange(collate(item))) for item in loader.dataset])
        else:
            items = cls(_Reader(name, loader.dataset, collate, arrange), _numbers(name, loader))
        if not len(items):
            raise WidelimitError(f"{name} is empty. Pass at least one sample.")
        if list(items[:_READ_TWICE].contents()) != list(items[:_READ_TWICE].contents()):
            raise WidelimitError(
                f"{name} gives another sample each time that one is read, as random augmentation does. Use the "
                "transforms of evaluation."
            )
        return items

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

    def __call__(self, number: int) -> Batch:
        batch = Batch.of(f"Sample {number} of {self.name}", self.arrange(self.collate(self.dataset[number])))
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
    if isinstance(item, tuple) or (
        isinstance(item, list) and not all(isinstance(x, numbers.Number | list) for x in item)
    ):
        return tuple(map(_alone, item))
    return (
        item
        if item is None or isinstance(item, str)
        else (item if isinstance(item, Tensor) else np.asarray(item))[None]
    )


def _numbers(name: str, loader: Any) -> Array:
    """A last, short batch counts, even if the loader drops it."""
    sampler = getattr(loader.batch_sampler, "sampler", None)

    def drawn() -> list[int]:
        return [number for batch in loader.batch_sampler for number in batch] if sampler is None else list(sampler)

    first, second = drawn(), drawn()
    shuffles = first != second or isinstance(sampler, data.RandomSampler | data.SubsetRandomSampler)
    if shuffles and sorted(first) != sorted(second):
        raise WidelimitError(f"{name} draws other samples in each epoch. Pass its dataset instead.")
    return np.array(sorted(first) if shuffles else first, int)


def split_label(batch: Any) -> tuple[Any, Any]:
    """The inputs, and the label or None. It is the last part of a tuple, or has a key such as "labels"."""
    if isinstance(batch, Mapping):
        label = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
        return {key: part for key, part in batch.items() if key not in _LABEL_KEYS}, label
    if not isinstance(batch, tuple | list):
        return batch, None
    return batch[0] if len(batch) <= 2 else tuple(batch[:-1]), batch[-1] if len(batch) > 1 else None


def without_label(module: nn.Module) -> Arrange:
    """The last part of a tuple stays if `forward` needs it, or has a place for it and it is more than a number."""
    signature = inspect.signature(module.forward)
    return partial(_without_label, {count for count in range(_MOST_PARTS) if _binds(signature, count)})


def _binds(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def _without_label(counts_taken: set[int], batch: Any) -> object:
    inputs, label = split_label(batch)
    if label is None or isinstance(batch, Mapping) or len(batch) not in counts_taken:
        return inputs
    return inputs if len(batch) - 1 in counts_taken and math.prod(np.shape(label)[1:]) == 1 else tuple(batch)
