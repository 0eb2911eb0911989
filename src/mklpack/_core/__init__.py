"""Compiled code that runs without the GIL. It trusts its callers to have checked their arguments."""
