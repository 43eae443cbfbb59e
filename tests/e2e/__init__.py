"""A package, so that its shared servers stop when its tests end."""
