"""This package holds what is particular to SGLang 0.5. Import it through `compat.installed`."""
