"""Puts our nodes into a graph: `rules` choose them, `rewrite` puts them in, and `sealing` readies them."""
