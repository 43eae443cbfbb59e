"""Probes of the state that requests share."""

from harness.probes.seams import around, note
from sglang_lilicorr.tree.shortlist import Shortlist


def shortlists(folder):
    """The tokens that the shortlist held, each time that it is emptied."""

    def hook(original, shortlist):
        note(folder, "shortlists", shortlist._tokens[:-1].tolist())
        original(shortlist)

    around(Shortlist.forget, hook)
