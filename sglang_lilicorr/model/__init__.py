"""The drafter's networks in plain torch."""
