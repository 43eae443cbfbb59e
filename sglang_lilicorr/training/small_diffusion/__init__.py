"""Trains a small block-diffusion model in minutes, for the demo, the tests and the benchmarks."""
