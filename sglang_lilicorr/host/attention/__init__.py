"""Makes SGLang's GPU attention backends verify a tree, without waiting for the device.

On FlashAttention and FlashInfer a verify's attention is split in two. The library's kernel reads
the *far* keys, a range of the prefix that needs no mask. Our kernel reads the few *near* keys,
the tree's among them, under a small mask, and merges the two results. SGLang's Triton kernel takes
a mask that spans the context, so it needs no split. docs/gpu-path.md has the reasons.

Start with `backends`, which chooses among `flash_attention`, `flashinfer` and `triton`. `mask`
holds the tree mask, `layers` has what the backends share, and `block_forward` runs a forward.
In shapes, N is the number of requests and Q the number of tokens that each has in the forward.
"""
