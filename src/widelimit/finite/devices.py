"""Where features are computed: on the GPU, once a sample has come out there as it does on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from widelimit.core import gpu
from widelimit.core.checks import Array

_TOLERANCE = 1e-4
BATCH_GROWTH = {"cpu": 1, "cuda": 64}  # a CPU's batch stays in its cache, and a card's must fill it
_verdicts: dict[object, bool] = {}


def on_best_device(key: object, compute: Callable[[Array, str], Array], x: Array) -> Array:
    """`compute(x, device)`. The check is made once for each `key`."""
    with _plain_float32():
        if gpu.torch_card() and key not in _verdicts:
            _verdicts[key] = gpu.agrees("features", lambda device: compute(x[:2], device), _TOLERANCE)
        return compute(x, (gpu.torch_card() if _verdicts.get(key) else None) or "cpu")


@contextmanager
def _plain_float32() -> Iterator[None]:
    """cuDNN would otherwise round to ten bits, and so would a caller's autocast."""
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        if gpu.torch_card() != "cuda":
            yield
            return
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        try:
            with torch.autocast("cuda", enabled=False), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                yield
        finally:
            torch.set_float32_matmul_precision(precision)
