"""Inputs and checks for our kernels. They need only torch."""
