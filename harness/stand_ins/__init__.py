"""Torch in place of the GPU kernels under SGLang's own backends, so that those run on a CPU.

Each takes from its arguments what the real kernel takes, and syncs only where that does.
"""
