"""The engine on PyTorch's tensors and threads, for `mklpack.torch`."""
