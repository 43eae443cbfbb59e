"""The CPU platform's patches that only this version needs."""
