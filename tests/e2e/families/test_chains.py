"""Where only a chain is possible, it still gets lookup, automatic width and the paused step."""

import pytest

from harness.servers.device import ON_GPU
from harness.servers.server import rounds, tokens

pytestmark = pytest.mark.skipif(ON_GPU, reason="these tiny heads are too small for a GPU's kernels")


def test_a_chain_is_exact_under_any_widths(family):
    """That flag leaves the recurrent layers to SGLang, which keeps a state for each node."""
    _, cases, serve, _ = family("qwen3_5_text")
    flags = "--enable-linear-replayssm --mamba-radix-cache-strategy no_buffer"
    flags += " --disable-overlap-schedule"
    repeating = cases[0].prompt + cases[0].answer[:24] + cases[0].prompt
    with serve("LILICORR", flags, ["steps", "scripted_widths"]) as server:
        with server.scripted(6, 1, 4, 6, 1, 1) as steps:
            answers = server.together(cases)
        with server.scripted(6):
            found, unaided = (server.generate(one, 20) for one in (repeating, cases[0].prompt))
        (line,) = (line for line in server.log().splitlines() if "not a tree" in line)
        assert "intermediate_ssm" in server.log()
        report = server.state()["lilicorr"]
    assert "--enable-linear-replayssm" in line
    assert (report["widths"], report["fanout"], report["lookup"]) == ([1, 2, 4, 6], 1, True)
    assert tokens(answers) == [case.answer for case in cases]
    assert {len(step["parents"]) for step in steps} == {1, 4, 6}
    assert rounds([found]) < rounds([unaided])
