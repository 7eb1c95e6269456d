"""Samples that are not independent, and which of them must be held out together."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from widelimit._util.checks import Array

_PARTS = 3
_LATEST_SHARE = 0.25
_PERIODS = 8  # of the latest samples, whose mean errors count as independent


class Fold(NamedTuple):
    scored: Array
    hidden: Array  # from the model that predicts the scored samples, with which it begins


@dataclass(frozen=True)
class Dependence:
    """It is false for independent samples. With both fields, a new sample is a later one from a new group."""

    groups: Array | None = None  # a number for each sample
    order: Array | None = None  # its rank in time

    def __bool__(self) -> bool:
        return self.groups is not None or self.order is not None

    def __str__(self) -> str:
        if self.order is None:
            return "whole groups" if self else "single samples"
        return "the latest samples" + " of whole groups" * (self.groups is not None)

    def taken(self, rows: Array) -> Self:
        return type(self)(*(None if part is None else part[rows] for part in (self.groups, self.order)))

    def splits(self, count: int) -> list[Fold]:
        """A few large folds of the `count` samples, each of which leaves some to fit."""
        parts = np.arange(count) % _PARTS if self.groups is None else dealt(self.groups, _PARTS)
        masks = [(parts == part, parts == part) for part in range(_PARTS)]
        if self.order is not None:
            latest = _latest(self.order)
            masks = [(latest, latest)] if self.groups is None else [(part & latest, part | latest) for part, _ in masks]
        return [
            Fold(rows := np.flatnonzero(scored), np.r_[rows, np.flatnonzero(hidden & ~scored)])
            for scored, hidden in masks
            if scored.any() and not hidden.all()
        ]

    def folds(self) -> list[Fold]:
        """The smallest that keep dependent samples together. With none, each sample is left out by itself."""
        if self.order is not None:
            return self.splits(len(self.order))
        if self.groups is None:
            return []
        rows = np.argsort(self.groups, kind="stable")
        members = np.split(rows, np.flatnonzero(np.diff(self.groups[rows])) + 1)
        return [Fold(group, group) for group in members] if len(members) > 1 else []

    @property
    def clusters(self) -> Array | None:
        """A number that held-out samples share if their errors go together."""
        if self.groups is not None or self.order is None:
            return self.groups
        return np.searchsorted(np.sort(self.order), self.order) * _PERIODS // len(self.order)


def dealt(groups: Array, parts: int) -> Array:
    """A part for each sample. The groups are dealt out by size, so that the parts are about equal."""
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-sizes, kind="stable"))[numbers] % parts


def _latest(order: Array) -> Array:
    """As near to their share as is possible without dividing the samples of one moment."""
    moments, counts = np.unique(order, return_counts=True)
    later = 1 - np.cumsum(counts[:-1]) / len(order)
    return order > moments[np.argmin(np.abs(later - _LATEST_SHARE)) if len(later) else 0]
