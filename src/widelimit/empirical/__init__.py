"""Networks of finite width in PyTorch: twins, Jacobians, and the NTK of a module."""
