"""Observers and faults that run inside a real server."""
