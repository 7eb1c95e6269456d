"""PyTorch, or else the error that says how to install it. Outside `empirical`, it is imported only from here."""

from widelimit._util.extras import require_extra

require_extra("torch", "torch")

import torch  # noqa: E402
from torch import Tensor, nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

__all__ = ["Tensor", "checkpoint", "functional", "nn", "torch"]
