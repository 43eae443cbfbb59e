"""Hot functions as Triton kernels, each with a twin in plain torch."""
