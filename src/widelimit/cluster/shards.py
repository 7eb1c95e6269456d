"""Where the shards of one matrix or table are, and getting an operation to them."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from distributed import Future

from widelimit._util.checks import Array, spans
from widelimit._util.memory import format_bytes
from widelimit._util.progress import Advance
from widelimit.cluster import tasks
from widelimit.cluster.dispatch import Cluster, Task, usable
from widelimit.cluster.job import Arrays
from widelimit.cluster.layout import Shard, units
from widelimit.cluster.tasks import Operation
from widelimit.matrices.store import MatrixFolder

_log = logging.getLogger(__name__)
_SUMMED_TOGETHER = 8
Use = Callable[[Any, Array], object]


@dataclass(eq=False)
class Shards:
    cluster: Cluster
    job: Callable[[str | None], Future]  # for any worker, or for this one
    all: list[Shard]
    strips: Callable[[Shard], list[Future]] = lambda shard: []  # the features that a panel's task is given
    keeps: bool = False  # the workers hold as many as they have room for; the others are made for each use
    stores: bool = False
    known: Array | None = None  # the values of all strips, if the client has them

    def __post_init__(self) -> None:
        self.kept: dict[Shard, Future | None] = {}
        self._unstored = set(self.all if self.stores else ())
        self._name = "tiles" if self.all[0].side is None else "features"
        self._largest_bytes = max(shard.bytes for shard in self.all)
        self.claim_room()

    def claim_room(self) -> None:
        """Workers may have joined since the last time."""
        if not self.keeps or len(self.kept) == len(self.all):
            return
        room = self.cluster.room()
        for shard in self.all[len(self.kept) :]:
            if (room := room - shard.bytes) < 0:
                break
            self.kept[shard] = None
        self.cluster.claims[self] = sum(shard.bytes for shard in self.kept)

    def mention_recomputing(self, what: str) -> None:
        if self.keeps and not self.stores and len(self.kept) < len(self.all):
            _log.info(
                "%s takes %s, and the workers have room for %s: the rest is computed again each time, until more of "
                "them join. A store avoids that.",
                what,
                *(format_bytes(sum(shard.bytes for shard in part)) for part in (self.all, self.kept)),
            )

    def unfinished(self, shards: Sequence[Shard]) -> list[Shard]:
        """Of those that are to be kept or stored."""
        finished = {shard for shard, future in self.kept.items() if future and future.status == "finished"}
        return [shard for shard in shards if (shard in self.kept or shard in self._unstored) and shard not in finished]

    def futures(self, shards: Sequence[Shard]) -> list[Future]:
        """Of those that are kept. One that is missing is made."""
        missing = [shard for shard in shards if shard in self.kept and not usable(self.kept[shard])]
        if (known := self.known) is None:
            made = self._submit("compute", tasks.keep, missing)
        else:
            made = [self.cluster.send(Arrays({s.regions[0]: known[s.regions[0].rows]}, s.side)) for s in missing]
        self.kept.update(zip(missing, made, strict=True))
        return [future for shard in shards if (future := self.kept.get(shard))]

    def compute(self, shards: Sequence[Shard], advance: Advance | None) -> None:
        def submit() -> list[Future]:
            return self.futures(wanted) + self._submit("store", tasks.store, [s for s in wanted if s not in self.kept])

        if wanted := self.unfinished(shards):
            self.cluster.run(submit, None, advance, units(wanted))
            self._unstored -= set(wanted)

    def apply(self, operation: Operation, use: Use, advance: Advance | None = None) -> None:
        """Call `use` with each key and result. `advance` counts the units of the shards that it needs."""
        self.claim_room()
        shards = [shard for shard in self.all if any(map(operation.needs, shard.regions))]
        self.compute(fresh := self.unfinished(shards), advance)

        def submit() -> list[Future]:
            futures = self._uses(shards, self.cluster.send(operation))
            while operation.sums and len(futures) > 1:
                sums = [Task(tasks.add_up, futures[group]) for group in spans(len(futures), _SUMMED_TOGETHER)]
                futures = self.cluster.submit("sum", sums, spread=False)
            return futures

        def use_all(result: Arrays) -> None:
            for key, values in result.parts.items():
                use(key, values)

        self.cluster.run(submit, use_all, advance, units(shards) - units(fresh))

    def stacked(self, operation: Operation, shape: tuple[int, ...], advance: Advance | None) -> Array:
        """The results of an operation whose keys are first rows."""
        result = np.empty(shape)
        self.apply(operation, lambda top, values: np.copyto(result[top : top + len(values)], values), advance)
        return result

    def _uses(self, shards: list[Shard], operation: Future) -> list[Future]:
        others = [shard for shard in shards if shard not in self.kept]
        afresh = self._submit("recompute", tasks.use_afresh, others, operation, repeated=self.keeps)
        return self.cluster.submit(f"use-{self._name}", list(self._beside_kept(shards, operation))) + afresh

    def _beside_kept(self, shards: list[Shard], operation: Future) -> Iterator[Task]:
        by_holder, futures = defaultdict(list), self.futures(shards)
        for future, holder in zip(futures, self.cluster.holders(futures), strict=True):
            by_holder[holder].append(future)
        if not by_holder.keys() - {None} <= self.cluster.workers.keys():
            self.cluster.refresh()
        # A task for each thread, but never many shards at once, since the worker may have spilled them to disk.
        most = max(1, self.cluster.task_bytes // self._largest_bytes)
        for holder, held in by_holder.items():
            worker = self.cluster.workers.get(holder or "")
            for group in spans(len(held), min(most, -(-len(held) // worker.threads)) if worker else 1):
                yield Task(tasks.use_kept, [operation, *held[group]], near=holder)

    def _submit(
        self, verb: str, work: Callable[..., object], shards: list[Shard], *first: Future, repeated: bool = False
    ) -> list[Future]:
        """Work that is `repeated` is dealt out to the workers, so that each can use its own copy of the samples."""
        places = itertools.cycle(self.cluster.slots if repeated else [None])
        batch = [
            Task(partial(work, shard), [*first, self.job(place), *self.strips(shard)], shard.number, place)
            for shard, place in zip(shards, places, strict=False)
        ]
        return self.cluster.submit(f"{verb}-{self._name}", batch)


@dataclass(eq=False, kw_only=True)
class StoredShards(Shards):
    """Tiles in a store that every worker sees."""

    folder: MatrixFolder
    precision: float
    stores: bool = True

    def apply(self, operation: Operation, use: Use, advance: Advance | None = None) -> None:
        with suppress(tasks.MissingTile):
            return super().apply(operation, use, advance)
        self._unstored = set(self.all)  # a tile was damaged or deleted since it was checked
        super().apply(operation, use)

    def _uses(self, shards: list[Shard], operation: Future) -> list[Future]:
        self.cluster.refresh()
        groups = spans(len(shards), -(-len(shards) // self.cluster.threads))
        reads = (partial(tasks.use_stored, shards[group], self.folder, self.precision) for group in groups)
        return self.cluster.submit("read-tiles", [Task(read, [operation]) for read in reads])
