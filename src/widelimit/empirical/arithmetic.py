"""The large products and arrays of an empirical kernel, each in the way that is quickest on its device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_LONGEST_SUM = 1 << 16
_LEAST_FOR_ONEDNN = 1 << 22  # multiplications; fewer do not repay a call's setup
_LARGEST_REUSED = 32_000_000  # glibc always takes larger blocks from the system


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """NumPy asks for huge pages, and so has a fraction of the page faults."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(shape, str(dtype).removeprefix("torch.")))


def keep_freed_memory() -> None:
    """glibc keeps twice the largest block that was ever freed. It gives back the rest, for each pass to fault in again.

    This block is never written, so it takes no memory.
    """
    torch.empty(_LARGEST_REUSED, dtype=torch.uint8, device="cpu")


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    """On AMD's processors it is twice as fast as MKL, which `@` calls. It would copy a strided matrix."""
    dense = a.is_contiguous() and (b.is_contiguous() or b.T.is_contiguous())
    large = a.is_cpu and a.dtype == torch.float32 and a.numel() * len(b) >= _LEAST_FOR_ONEDNN
    return dense and large and bool(torch.backends.mkldnn.enabled) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def row_products(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T."""
    return torch.ops.mkldnn._linear_pointwise.default(a, b, None, "none", [], "") if _suits_onednn(a, b) else a @ b.T


def partial_row_products(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    """Their sum is a @ b.T, and is more accurate in float64. oneDNN rounds less, so it gets longer rows."""
    length = _LONGEST_SUM * (2 if a.shape[1] <= 2 * _LONGEST_SUM and _suits_onednn(a, b) else 1)
    return map(row_products, a.split(length, 1), b.split(length, 1))


def write_products(a: Tensor, b: Tensor, out: Tensor) -> None:
    """out[i] = a[i] @ b[i]."""
    if _suits_onednn(a[0], b[0].T):
        for left, right, target in zip(a, b, out, strict=True):
            target.copy_(row_products(left, right.T))
    else:
        torch.bmm(a, b, out=out)
