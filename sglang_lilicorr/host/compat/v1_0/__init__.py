"""What is particular to SGLang 1.0. The adapters reach it through `compat.installed`."""
