"""Networks of finite width, in PyTorch."""

from widelimit.core.extras import require_extra

require_extra("torch", "torch")
