"""Training on what a running server has recorded: `lilicorr adapt` and `train --server`."""
