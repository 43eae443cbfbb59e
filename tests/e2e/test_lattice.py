"""What training and `lilicorr check` see is what the server computes."""

from harness.oracles.lattices import assert_served, offline_lattices, training_lattice
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.training.drafter import Drafter


def test_the_training_forward_gives_the_served_lattice(
    server, trained_drafter, model, tokenizer, cases
):
    (config, tensors), target = load_drafter(trained_drafter), Target(model, tokenizer)
    drafter, text = Drafter(config, target, tensors), cases[0].prompt + cases[0].answer
    assert_served(
        server("tree eager"),
        cases[0],
        lambda anchor: training_lattice(drafter, target, text, anchor),
    )


def test_so_does_the_check(server, trained_drafter, model, tokenizer, cases):
    expected = offline_lattices(trained_drafter, Target(model, tokenizer), cases[0])
    assert_served(server("tree eager"), cases[0], expected)
