"""Train a drafter on answers that the target writes itself. Never imports sglang."""
