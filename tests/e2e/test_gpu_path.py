"""The path that a GPU takes, shown on a CPU: captured masks, Triton's attention, no host sync."""

from itertools import takewhile

import pytest

from harness.oracles.exactness import check_later_siblings, took_a_later_sibling
from harness.servers.server import tokens


def test_a_later_sibling_sees_only_its_ancestors(server, model, cases):
    check_later_siblings(server("tree replayed"), model, cases[0].prompt, 40)


def before_a_later_sibling(server, prompt):
    """`prompt`, continued so far that its first step accepts a later sibling."""
    with server.recording("steps") as steps:
        answer = server.generate(prompt, 32)["output_ids"]
    earlier = takewhile(lambda step: not took_a_later_sibling(step), steps)
    return prompt + answer[: sum(len(step["path"]) for step in earlier)]


@pytest.mark.matrix  # CI has a tiny model on this backend.
def test_sglangs_triton_backend_reads_the_captured_mask(
    server, serve, interpreter_zygote, model, tokenizer
):
    """Our own kernels run under the interpreter too, and so does a step without a draft."""
    flags = "--speculative-algorithm LILICORR --attention-backend triton --cuda-graph-bs-decode 1"
    probes = ["steps", "triton_in_graphs", "scripted_widths", "two_widths"]
    opening = tokenizer.encode("Tom has 3 apples and buys 5 more. This means he")
    prompt = before_a_later_sibling(server("tree replayed"), opening)
    with serve(f"{flags} --context-length 64", probes, parent=interpreter_zygote) as interpreted:
        (interpreted.folder / "script.json").write_text("[16, 1]")
        check_later_siblings(interpreted, model, prompt, 6)
        assert set(interpreted.state()["lilicorr"]["steps"]) == {"1", "16"}


@pytest.fixture(scope="module")
def short(serve):
    """Drafts 3 of the 7 trained slots, in a context of 96 tokens."""
    flags = (
        "--speculative-algorithm LILICORR --speculative-num-steps 3 --speculative-num-draft-tokens "
        "12 --cuda-graph-bs-decode 1 4 --context-length 96"
    )
    with serve(flags, ["steps", "launches", "without_lookup"]) as server:
        yield server


def test_short_drafts(short, cases):
    with short.recording("steps") as steps:
        answer = short.generate(cases[3].prompt, 28)
    assert answer["output_ids"] == cases[3].answer[:28]
    assert {len(step["parents"]) for step in steps} == {12}
    assert max(len(step["path"]) for step in steps) == 4


def launches_of_a_shrinking_batch(server, cases):
    batch = [(cases[0], 8), (cases[2], 20), (cases[3], 32)]
    prompts = [case.prompt for case, _ in batch]
    sampling = [{"temperature": 0, "max_new_tokens": length} for _, length in batch]
    with server.recording("launches") as steps:
        answers = server.post("/generate", input_ids=prompts, sampling_params=sampling).json()
    assert tokens(answers) == [case.answer[:length] for case, length in batch]
    return steps


def test_a_step_never_syncs_and_its_launches_do_not_grow_with_the_batch(short, cases):
    steps = launches_of_a_shrinking_batch(short, cases)
    assert {2, 3} <= {step["requests"] for step in steps}
    assert [sync for step in steps for sync in step["syncs"]] == []
    assert {step["launches"].count("replay") for step in steps} == {2}
    # A lone request takes fewer: it needs no padding, and its slices no copies.
    assert len({len(step["launches"]) for step in steps if step["requests"] > 1}) == 1


def test_the_tree_takes_no_more_launches_than_stock(short, server, cases):
    def between_and_after(one):
        steps = launches_of_a_shrinking_batch(one, cases)
        launches = next(step["launches"] for step in steps if step["requests"] == 3)
        draft, verify = (place for place, name in enumerate(launches) if name == "replay")
        return verify - draft - 1, len(launches) - verify - 1

    ours, stock = between_and_after(short), between_and_after(server("stock"))
    assert ours[0] <= stock[0]
    assert ours[1] <= stock[1]


def test_neighbours_run_to_the_context_limit(short, server, cases):
    prompts = [cases[0].prompt, cases[3].prompt]
    sampling = {"temperature": 0, "max_new_tokens": None, "ignore_eos": True}
    answers = short.post("/generate", input_ids=prompts, sampling_params=sampling).json()
    for prompt, ids in zip(prompts, tokens(answers), strict=True):
        assert len(prompt) + len(ids) >= 94
        assert ids == server("plain").generate(prompt, len(ids), ignore_eos=True)["output_ids"]
    short.flush()  # The idle scheduler checks for leaked slots, and dies of one.
    assert short.generate(cases[5].prompt, 2)["output_ids"] == cases[5].answer
