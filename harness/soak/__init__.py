"""A differential soak: random requests, arrivals and aborts, against an oracle."""
