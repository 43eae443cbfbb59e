"""Tiny targets and drafters, and the bundled ones as other tools would have saved them."""
