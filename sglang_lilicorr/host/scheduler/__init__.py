"""Which requests SGLang's scheduler takes, and what it answers about itself."""
