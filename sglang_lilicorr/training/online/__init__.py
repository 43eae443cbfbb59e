"""Training on what a running server has recorded."""
