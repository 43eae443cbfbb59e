"""Calibration is shared by all requests, so it learns from none that has a salt."""

from types import SimpleNamespace

import pytest
import torch

from sglang_lilicorr.speculative.drafter import Drafter
from sglang_lilicorr.speculative.shape import DraftShape


def weights_after(salts, draws):
    """In every step, the target draws `draws[i]` for request i. Token 1 is the first candidate."""
    config = SimpleNamespace(
        shape=DraftShape(4, 3, 2),
        drafter=SimpleNamespace(topk=2),
        uses_lookup=False,
        calibrates=True,
    )
    runner = SimpleNamespace(slot_table=range(4), device="cpu", on_forward=lambda _: None)
    drafter = Drafter(config, runner, None, SimpleNamespace(tp_broadcast=lambda values: values))
    drawn = torch.tensor(draws)
    edges = drafter.last_draft(4, drawn).edges
    edges.tokens[:] = torch.tensor([1, 2])
    edges.log_probs[:] = torch.tensor([0.5, 0.3]).log()
    accepted = SimpleNamespace(tokens=drawn[:, None], lengths=torch.ones_like(drawn))
    for _ in range(16):
        drafter.learn([SimpleNamespace(cache_salt=salt) for salt in salts], edges, accepted)
    return drafter.calibration.weights


@pytest.mark.parametrize(("salts", "draws"), [(["a", None], [9, 1]), ([None, "a"], [1, 9])])
def test_a_salted_neighbour_leaves_no_trace(salts, draws):
    alone = weights_after([None], [1])
    assert weights_after(salts, draws).equal(alone)
    assert not weights_after([None, None], draws).equal(alone)
