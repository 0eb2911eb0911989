# The norm operator on tensors.
