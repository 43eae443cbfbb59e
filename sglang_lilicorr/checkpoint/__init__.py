"""Drafter files to one frozen configuration and canonical tensors, and back."""
