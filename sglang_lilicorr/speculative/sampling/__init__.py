"""The target's token after each node of a tree, under every option of its request."""
