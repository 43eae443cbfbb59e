"""How each of SGLang's attention backends verifies a tree, without a sync and in shared buffers."""
