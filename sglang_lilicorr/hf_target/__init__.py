"""The target in transformers, without a server. Training, `check` and `bench` share it."""
