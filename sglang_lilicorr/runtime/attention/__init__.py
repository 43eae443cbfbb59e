"""How each of SGLang's attention backends sees a tree."""
