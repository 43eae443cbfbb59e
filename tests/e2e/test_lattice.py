"""What training sees is what the server computes."""

import torch

from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.training.drafter import Drafter, training_lattice
from sglang_lilicorr.training.target import Target


def test_the_training_forward_gives_the_served_lattice(server, trained_drafter, smollm, cases):
    ours, case = server("tree eager"), cases[0]
    with ours.recording("steps") as steps, ours.recording("lattices") as lattices:
        ours.generate(case.prompt, 16)
    target = Target.load(smollm, torch.device("cpu"))
    config, tensors = load_drafter(trained_drafter)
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
