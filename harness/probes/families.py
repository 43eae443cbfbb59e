"""Probes for the tests of each kind of target. Name one as `harness.probes.families:NAME`."""

import os

import torch

from harness.probes.seams import around, skip


def retracting(_folder):
    """Answers this short seldom outgrow their room."""
    from sglang.srt.managers import scheduler

    assert not scheduler.TEST_RETRACT
    scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, 23


def with_lookup(_folder):
    os.environ["SGLANG_LILICORR_LOOKUP"] = "1"


def without_links(_folder):
    """Recurrent layers then take a tree for a chain."""
    from sglang_lilicorr.host.attention.mask import ancestors

    around(ancestors, lambda original, *args: torch.ones_like(original(*args)).tril())


def without_state_commit(_folder):
    from sglang_lilicorr.kernels.state_commit import commit_states

    skip(commit_states)


def windows_by_index(_folder):
    from sglang_lilicorr.speculative.key_split import depths_of

    around(depths_of, lambda original, own: original(torch.ones_like(own)))
