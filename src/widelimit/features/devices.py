"""Where features are computed: on the GPU, once a sample has come out there as it does on the CPU."""

import logging
from collections.abc import Callable

from widelimit._util import gpu
from widelimit._util.checks import Array
from widelimit._util.pytorch import torch
from widelimit.empirical.function import without_tf32

_log = logging.getLogger(__name__)
_TOLERANCE = 1e-4
BATCH_GROWTH = {"cpu": 1, "cuda": 64}  # a CPU's batch stays in its cache, and a card's must fill it
_verdicts: dict[object, bool] = {}


def on_best_device(key: object, compute: Callable[[Array, str], Array], x: Array) -> Array:
    """`compute(x, device)`. The check is made once for each `key`."""
    card = gpu.torch_card()
    with torch.inference_mode(), torch.autocast("cpu", enabled=False), without_tf32(card is not None):
        if card and key not in _verdicts:
            _verdicts[key] = gpu.agrees("features", lambda device: compute(x[:2], device), _TOLERANCE)
        if card and _verdicts[key]:
            try:
                return compute(x, card)
            except torch.OutOfMemoryError:
                _verdicts[key] = False
                _log.warning("The GPU's memory is full, so these features go on with the CPU.")
        return compute(x, "cpu")
