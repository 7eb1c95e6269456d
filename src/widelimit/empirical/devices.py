"""Where features are computed: on the GPU, once a sample has come out there as it does on the CPU."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

from widelimit._util import gpu
from widelimit._util.checks import Array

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


@contextmanager
def without_tf32(on_card: bool) -> Iterator[None]:
    """cuDNN rounds float32 to ten bits by default, and the caller may have allowed the same for products."""
    backends: Any = torch.backends
    name, exact, owners = "allow_tf32", cast(Any, False), [backends.cuda.matmul, backends.cudnn]
    if hasattr(backends, "fp32_precision"):  # PyTorch 2.9 and later refuse a mix of the two ways
        name, exact, owners = "fp32_precision", "ieee", [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    before = [(owner, getattr(owner, name)) for owner in owners if on_card]
    try:
        for owner, _ in before:
            setattr(owner, name, exact)
        with torch.autocast("cuda", enabled=False):
            yield
    finally:
        for owner, value in before:
            setattr(owner, name, value)
