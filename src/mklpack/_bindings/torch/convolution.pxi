# The convolution operator on tensors.
