# The pointwise operator on tensors.
