"""Lattice, lookup, tree, acceptance and width. None of it makes the host wait for a GPU."""
