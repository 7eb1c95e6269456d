"""Any plan, on all cores or through PyTorch on a GPU. The reference engine prepares the samples."""

import logging
import threading
from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import numpy as np

from widelimit._util import gpu
from widelimit._util.blas import one_thread_each
from widelimit._util.checks import Array
from widelimit._util.progress import Advance
from widelimit._util.threads import thread_count
from widelimit.engines.accuracy.guard import nowhere
from widelimit.engines.dense.batch import Batch, Samples, stage_data
from widelimit.engines.dense.stages import stages_of
from widelimit.engines.evaluator import BatchedEvaluator
from widelimit.engines.propagation import values_per_pair
from widelimit.engines.reference import ReferenceEvaluator, Shortcut, batch_entries
from widelimit.networks.plan import Plan, nonlinear_steps, summary_size

_log = logging.getLogger(__name__)
_VALUES_PER_BATCH = 1 << 17  # a few such tensors stay in cache
_VALUES_ON_CARD = 1 << 24  # about 2 GB in all
_CARD_TOLERANCE = 1e-7


class DenseEvaluator(BatchedEvaluator[Samples]):
    """A tile of at least `card_from` values goes to the GPU, if PyTorch has one and it passes a check."""

    largest_tile = 1024

    def __init__(self, plan: Plan, tangent: bool, card_from: float) -> None:
        self.plan, self._tangent, self._card_from, self._stages = plan, tangent, card_from, stages_of(plan)
        self._reference = ReferenceEvaluator(plan, tangent, thread_count(), compiled=True)
        self._card_works: bool | None = None
        fields = sum(map(summary_size, nonlinear_steps(plan.steps)))
        self.sample_bytes = self._reference.sample_bytes + 16 * fields * plan.positions

    def batch_bytes(self, side: int, per_pair: int) -> int:
        return self._reference.batch_bytes(side, per_pair)

    def prepare(self, x: Array) -> Samples:
        with one_thread_each() if len(x) > 1 else nullcontext():
            checked = self._reference.prepare(x)
        return Samples(checked, self._stages, list(stage_data(self._stages, checked)))

    def tile(self, first: Samples, second: Samples, wanted: Array, advance: Advance, out: Array) -> None:
        batches: dict[int, Batch] = defaultdict(partial(Batch, self._tangent))

        def on_cpu(rows: slice, columns: slice) -> Array:
            return batches[threading.get_ident()].entries(first, rows, second, columns)

        def on(device: str, rows: slice, columns: slice) -> Array:
            return on_cpu(rows, columns) if device == "cpu" else self._in_pytorch(device, first, rows, second, columns)

        def on_card(rows: slice, columns: slice) -> Array:
            try:
                return on(card if self._card_works and (card := gpu.torch_card()) else "cpu", rows, columns)
            except RuntimeError as error:  # such as full memory
                self._card_works = False
                _log.warning("The GPU failed, so the CPU computes this kernel. %s", error)
                return on_cpu(rows, columns)

        pairs = int(np.count_nonzero(wanted))
        large = pairs * values_per_pair(first.checked.plan, second.checked.plan) >= self._card_from
        if large and self._card_works is None:
            sample = partial(on, rows=slice(1), columns=slice(-1, None))
            self._card_works = gpu.agrees("general kernels", lambda device: sample(device).copy(), _CARD_TOLERANCE)
        if large and self._card_works:
            way = Shortcut(on_card, _VALUES_ON_CARD, 1)
        else:
            way = Shortcut(on_cpu, _VALUES_PER_BATCH, thread_count())
        with one_thread_each() if pairs > 1 else nullcontext():  # one large pair is best left to BLAS's threads
            self._reference.tile(first.checked, second.checked, wanted, advance, out, way)

    def _in_pytorch(self, device: str, first: Samples, rows: slice, second: Samples, columns: slice) -> Array:
        from widelimit._util.pytorch import torch
        from widelimit.networks.torch_maths import TORCH

        taken = partial(torch.tensor, device=device)
        return TORCH.rounded(
            batch_entries(TORCH, self._tangent, first.checked, rows, second.checked, columns, taken, nowhere)[0]
        )
