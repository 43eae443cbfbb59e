"""Unmasking rules for diffusion language models. Imports torch only."""
