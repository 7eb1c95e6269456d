"""Networks of finite width in PyTorch: twins, Jacobians, and the NTK of a module."""

from widelimit._util import pytorch  # noqa: F401  # all of this folder needs it, and its error names the extra
