"""The adapters and patches for SGLang 0.5."""
