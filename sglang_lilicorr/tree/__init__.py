"""From a drafter's candidates to a tree of drafts, and to the path that the target accepts.

Everything here works on tensors of fixed shapes, and never makes the host wait for a GPU.
"""
