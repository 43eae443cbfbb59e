"""Block diffusion decoding, from a forward's logits to the next step's blocks."""
