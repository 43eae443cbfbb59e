"""Draws the target's token after each node of a tree, under every option of the node's request.

Start with `sampler`. Each node is treated as plain decoding would treat it after that node's
ancestors, which is what keeps the output exact.
"""
