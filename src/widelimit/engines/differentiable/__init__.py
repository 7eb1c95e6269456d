"""`Kernel.torch`: a kernel matrix that PyTorch can differentiate."""
