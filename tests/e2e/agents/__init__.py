"""What agents send, on a tiny trained target whose steps take random widths."""
