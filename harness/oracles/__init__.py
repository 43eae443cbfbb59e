"""Slow, plain implementations that say what the right answer is."""
