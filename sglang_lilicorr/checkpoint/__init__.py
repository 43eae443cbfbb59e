"""This package reads a drafter's files in any layout, and writes them in the public one or GGUF.

`load.load_drafter` is the way in. It returns a frozen `DrafterConfig` and *canonical* tensors:
dense, checked, and under their *public* names, which are those that stock SGLang loads. So the
rest of the plugin need not know which tool wrote a drafter.
"""
