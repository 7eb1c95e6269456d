"""Any plan, on all cores or through PyTorch on a GPU. The reference engine prepares the samples."""

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np

from widelimit._util import gpu
from widelimit._util.checks import Array, spans
from widelimit._util.progress import Advance
from widelimit._util.threads import run_all, thread_count
from widelimit.engines.accuracy.guard import nowhere
from widelimit.engines.dense.layout import row_length
from widelimit.engines.dense.narrow import float32_gaps, suits_float32
from widelimit.engines.dense.pair import pair_script
from widelimit.engines.dense.stages import Samples, stages_of, with_data
from widelimit.engines.evaluator import BatchedEvaluator
from widelimit.engines.propagation import values_per_pair
from widelimit.engines.reference import ReferenceEvaluator, batch_entries, batches_of
from widelimit.networks.plan import Plan, nonlinear_steps, summary_size

_log = logging.getLogger(__name__)
_VALUES_PER_TASK = 1 << 21
_COLUMNS_TOGETHER = 4  # the data of so many samples stays in cache
_VALUES_ON_CARD = 1 << 24  # about 2 GB in all
_CARD_TOLERANCE = 1e-7


class DenseEvaluator(BatchedEvaluator[Samples]):
    """A tile of at least `card_from` values goes to the GPU, if PyTorch has one and it passes a check."""

    largest_tile = 1024

    def __init__(self, plan: Plan, tangent: bool, card_from: float) -> None:
        self.plan, self._tangent, self._card_from, self._stages = plan, tangent, card_from, stages_of(plan)
        self._reference = ReferenceEvaluator(plan, tangent, thread_count(), compiled=True)
        self._card_works: bool | None = None
        self._narrow = suits_float32(plan, tangent)
        rows = 2 * (plan.channels + sum(map(summary_size, nonlinear_steps(plan.steps))))
        self.sample_bytes = self._reference.sample_bytes + 8 * rows * row_length(plan.positions)

    def batch_bytes(self, side: int, per_pair: int) -> int:
        return self._reference.batch_bytes(side, per_pair)

    def prepare(self, x: Array) -> Samples:
        checked, gaps = self._reference.prepare(x), np.full(len(x), np.inf)
        if self._narrow:
            gaps = float32_gaps(checked, self._reference.guard.precision)
        return with_data(checked, self._stages, gaps)

    def tile(self, first: Samples, second: Samples, wanted: Array, advance: Advance, out: Array) -> None:
        left, right = first.checked, second.checked
        easy = wanted & (left.safe_gaps[:, None] <= 0) & (right.safe_gaps <= 0)
        if (hard := wanted & ~easy).any():
            self._reference.tile(left, right, hard, advance, out)
        if np.count_nonzero(easy) * values_per_pair(left.plan, right.plan) >= self._card_from:
            self._on_card(first, second, easy, advance, out)
        if (narrow := easy & np.isfinite(first.gaps)[:, None] & np.isfinite(second.gaps)).any():
            self._on_cpu(first, second, narrow, advance, out, 32)
            easy[narrow] = ~np.isfinite(out[narrow])
        if easy.any():
            self._on_cpu(first, second, easy, advance, out, 64)

    def _on_cpu(self, first: Samples, second: Samples, chosen: Array, advance: Advance, out: Array, bits: int) -> None:
        """In float32, a pair that is too close at a kink gives NaN."""
        script, threads = pair_script(first, second, self._tangent, bits), thread_count()
        table, per_pair = script.table(), values_per_pair(first.checked.plan, second.checked.plan)
        pairs = max(1, min(_VALUES_PER_TASK // (per_pair + 256), int(chosen.sum()) // (4 * threads - 3)))

        def tasks() -> Iterator[tuple[Array, Array]]:
            for strip in spans(chosen.shape[1], max(_COLUMNS_TOGETHER, pairs // len(chosen))):
                rows, columns = np.nonzero(chosen[:, strip])
                yield from ((rows[at], columns[at] + strip.start) for at in spans(len(rows), pairs))

        def work(task: tuple[Array, Array]) -> int:
            out[task] = entries = script.run(table, *task)
            return len(entries) if bits == 64 else int(np.isfinite(entries).sum())

        run_all(work, tasks(), threads=threads, finished=advance)

    def _on_card(self, first: Samples, second: Samples, chosen: Array, advance: Advance, out: Array) -> None:
        """It clears in `chosen` what it has computed."""

        def corner(device: str) -> Array:
            if device != "cpu":
                return self._in_pytorch(device, first, slice(1), second, slice(-1, None))
            script = pair_script(first, second, self._tangent)
            return script.run(script.table(), np.array([0]), np.array([chosen.shape[1] - 1]))

        if self._card_works is None:
            self._card_works = gpu.agrees("general kernels", corner, _CARD_TOLERANCE)
        if not (self._card_works and (card := gpu.torch_card())):
            return
        pairs = _VALUES_ON_CARD // values_per_pair(first.checked.plan, second.checked.plan)
        try:
            for rows, columns in batches_of(chosen, pairs):
                marks = chosen[rows, columns]
                out[rows, columns][marks] = self._in_pytorch(card, first, rows, second, columns)[marks]
                advance(int(np.count_nonzero(marks)))
                marks[:] = False
        except RuntimeError as error:  # such as full memory
            self._card_works = False
            _log.warning("The GPU failed, so the CPU computes this kernel. %s", error)

    def _in_pytorch(self, device: str, first: Samples, rows: slice, second: Samples, columns: slice) -> Array:
        from widelimit._util.pytorch import torch
        from widelimit.networks.torch_maths import TORCH

        pairs, taken = (first.checked, rows, second.checked, columns), partial(torch.tensor, device=device)
        return TORCH.rounded(batch_entries(TORCH, self._tangent, *pairs, taken, nowhere)[0])
