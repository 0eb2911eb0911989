"""One call of a recurrent stack, for swapped modules and for our own alike."""
