"""This package holds the CPU platform's computations and its graph recorder, without SGLang."""
