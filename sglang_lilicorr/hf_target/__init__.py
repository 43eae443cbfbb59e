"""Runs the target in transformers, without a server, for training and for `lilicorr check`."""
