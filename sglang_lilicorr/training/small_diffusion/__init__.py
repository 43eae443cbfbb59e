"""A small block-diffusion model, trained in minutes, for the demo, the tests and benchmarks."""
