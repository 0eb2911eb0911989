"""What stands in for the `forward` of each kind of layer. `base.py` has what they share."""
