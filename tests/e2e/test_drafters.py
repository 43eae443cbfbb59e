"""What training sees is what the server computes, and the bundled drafter is a public one."""

import pytest
import torch

from sglang_lilicorr.bundled import DEMO_TARGET, bundled_drafter
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.training.drafter import Drafter, training_lattice
from sglang_lilicorr.training.target import Target
from tests.support.servers import rounds, tokens

BUNDLED = bundled_drafter(DEMO_TARGET)


def check_lattices(server, folder, smollm, case):
    with server.recording("steps") as steps, server.recording("lattices") as lattices:
        server.generate(case.prompt, 16)
    target = Target.load(smollm, torch.device("cpu"))
    config, tensors = load_drafter(folder)
    drafter = Drafter(config, target, tensors)
    anchor = len(case.prompt)
    assert len(steps) > 2
    for step, (candidates, log_probs) in zip(steps, lattices, strict=True):
        expected = training_lattice(drafter, target, case.prompt + case.answer, anchor)
        assert candidates == expected.tokens[0].tolist()
        torch.testing.assert_close(
            torch.tensor(log_probs), expected.log_probs[0], atol=2e-3, rtol=0
        )
        anchor += len(step["path"])


def test_the_training_forward_gives_the_served_lattice(server, starter, smollm, cases):
    check_lattices(server("tree eager"), starter, smollm, cases[0])


@pytest.fixture(scope="module")
def bundled_chain(serve):
    flags = "--speculative-algorithm LILICORR --speculative-eagle-topk 1 --disable-cuda-graph"
    flags += " --disable-overlap-schedule"
    with serve(flags, ["steps", "lattices"], drafter=BUNDLED) as server:
        yield server


def test_so_it_does_for_the_bundled_drafter(bundled_chain, smollm, cases):
    check_lattices(bundled_chain, BUNDLED, smollm, cases[0])


def test_the_bundled_drafter_serves_unchanged_under_stock(serve, bundled_chain, alone, cases):
    ours = [bundled_chain.generate(case.prompt, len(case.answer)) for case in cases]
    with serve("--speculative-algorithm DFLASH --cuda-graph-bs-decode 1", drafter=BUNDLED) as stock:
        theirs = [stock.generate(case.prompt, len(case.answer)) for case in cases]
    assert tokens(ours) == tokens(theirs) == [case.answer for case in cases]
    assert rounds(ours) == rounds(theirs)
    assert sum(rounds(ours)) < sum(rounds(alone("chain eager")))
