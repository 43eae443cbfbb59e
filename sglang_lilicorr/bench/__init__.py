"""Measures several servers side by side, for `lilicorr bench`."""
