"""This package decides which requests SGLang's scheduler takes, and what it says of itself."""
