"""Starts real SGLang servers for the tests and the benchmarks."""
