"""Our unmasking rules inside SGLang's diffusion scheduler."""
