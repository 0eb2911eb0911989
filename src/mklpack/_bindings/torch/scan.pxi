# The scan operator on tensors.
