"""The portable CPU platform."""
