"""Chooses how many drafts each step verifies, by weighing their cost against their gain."""
