"""This package holds what is particular to SGLang 1.0. Import it through `compat.installed`."""
