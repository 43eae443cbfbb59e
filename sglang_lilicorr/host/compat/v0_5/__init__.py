"""What is particular to SGLang 0.5. The adapters reach it through `compat.installed`."""
