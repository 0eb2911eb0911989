# The pooling operator on tensors.
