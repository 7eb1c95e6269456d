"""The check that the card agrees with the CPU, and the way back if it does not."""

import logging

import numpy as np

from widelimit._util.arguments import argument
from widelimit._util.checks import Array
from widelimit._util.errors import AccuracyError
from widelimit._util.progress import Advance
from widelimit.engines.evaluator import Evaluator, Ready, Wrapping
from widelimit.engines.gpu import card

_log = logging.getLogger(__name__)
_CHECKED_ENTRIES = 4
_TOLERANCE = 1e-4  # of √(k(x, x) k(x', x')); the engines themselves differ by a tenth of that at most
_ELEMENTS_WORTH_COMPILING = 2e11  # about half a minute of the CPU engine on two cores


class CheckedEvaluator(Wrapping[Ready]):
    """Unless it must `insist`, the card waits for a job that repays compiling, and any failure goes back to the CPU."""

    def __init__(self, on_card: Evaluator[Ready], on_cpu: Evaluator[Ready], pair_cost: int, insist: bool) -> None:
        super().__init__(on_card)
        self._on_cpu, self._pair_cost, self._insist, self._failed, self._work = on_cpu, pair_cost, insist, False, 0
        self._checked: set[int] = set()  # of its generated programs
        self.tile_bytes = 6_000_000_000  # the card waits while the CPU prepares each tile, so tiles must be large

    def tile(self, first: Ready, second: Ready, wanted: Array, advance: Advance, out: Array) -> None:
        self._work += int(np.count_nonzero(wanted)) * self._pair_cost
        if self._insist:
            return self._checked_tile(first, second, wanted, advance, out)
        if self._work >= _ELEMENTS_WORTH_COMPILING and not self._failed and card.has_card():
            try:
                card.require_card()
                return self._checked_tile(first, second, wanted, advance, out)
            except Exception as error:  # from the driver, the compiler or the check
                self._failed = True
                _log.warning("The GPU failed, so the CPU computes this kernel. %s", error)
        self._on_cpu.tile(first, second, wanted, advance, out)

    def _checked_tile(self, first: Ready, second: Ready, wanted: Array, advance: Advance, out: Array) -> None:
        for program, made in enumerate(self.inner.tile(first, second, wanted, advance, out) or ()):
            if program not in self._checked and len(entries := np.flatnonzero(made)):
                sample, expected = np.zeros(made.shape, bool), np.empty(made.shape)
                sample.flat[entries[np.linspace(0, len(entries) - 1, _CHECKED_ENTRIES).astype(int)]] = True
                self._on_cpu.tile(first, second, sample, lambda entries: None, expected)
                bound = _TOLERANCE * np.outer(np.sqrt(first.diagonal), np.sqrt(second.diagonal))
                if (wrong := sample & np.isfinite(expected) & ~(np.abs(out - expected) <= bound)).any():
                    raise AccuracyError(
                        f"The GPU computes {out[wrong][0]:.8g} where the CPU computes {expected[wrong][0]:.8g}. Use "
                        f"{argument('engine', 'cpu')}, and please report this with the name of your card."
                    )
                self._checked.add(program)
