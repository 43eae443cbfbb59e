"""The maths of the portable CPU platform, in plain torch."""
