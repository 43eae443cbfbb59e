"""Lattice, tree and acceptance: fixed-shape tensor functions that never sync with the host."""
