"""`lilicorr check`: a drafter replayed against its target's own answers, with no server."""
