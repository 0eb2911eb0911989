"""`explain` and `tune`, which time the sessions that `accelerate` makes."""
