"""A package, so that its shared target is freed when its tests end."""
