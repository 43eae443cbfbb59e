"""SmolLM2 through SGLang's attention backends: on a GPU, or over stand-ins for their kernels."""

import pytest

from harness.oracles.exactness import assert_greedy, check_later_siblings, took_a_later_sibling
from harness.oracles.sampling import SIGNIFICANCE, draw_answers, fit
from harness.servers.device import DTYPE, GPU_BACKENDS, ON_GPU
from harness.servers.server import rounds, tokens

pytestmark = pytest.mark.any_device

# Three requests pad to a graph of four; five overflow into an eager forward.
COMMON = (
    f"--speculative-algorithm LILICORR --dtype {DTYPE} --context-length 256 "
    "--max-running-requests 8 --chunked-prefill-size 64 --sampling-backend flashinfer"
)
AUTOMATIC = f"{COMMON} --cuda-graph-bs-decode 1 4"
PROBES = ["gpu_kernels", "steps", "launches", "scripted_widths", "added_item", "seeded_requests"]
PROBES += ["unlearning"]
WIDTHS = 16, 1, 4, 1, 16, 16, 8


def flags_of(name):
    if name not in GPU_BACKENDS:
        pytest.skip(f"this GPU has no {name}")
    return f"--attention-backend {name}"


@pytest.fixture(scope="module", params=[pytest.param("fa3", marks=pytest.mark.quick), "flashinfer"])
def served(request, serve):
    with serve(f"{AUTOMATIC} {flags_of(request.param)}", PROBES) as server:
        yield server


on_one_server = pytest.mark.parametrize(
    "served", [pytest.param("fa3", marks=pytest.mark.matrix), "flashinfer"], indirect=True
)
"""For the slow tier, which would otherwise start the quick tier's server again."""


def test_a_churning_batch_is_exact_at_any_order_of_widths(served, model, cases):
    with served.scripted(*WIDTHS) as steps:
        answers = served.churn(cases, concurrency=7)
    assert_greedy(model, cases, answers)
    assert {len(step["parents"]) for step in steps} == {1, 4, 8, 16}
    assert served.state()["lilicorr"]["verify_forwards"]["replayed"] > 0


def test_a_batch_too_large_for_the_graphs(served, model, cases):
    before = served.state()["lilicorr"]["verify_forwards"]["eager"]
    short = [case._replace(answer=case.answer[:16]) for case in cases]
    with served.scripted(*WIDTHS), served.recording("launches") as steps:
        answers = served.together(short)
    assert_greedy(model, short, answers)
    assert served.state()["lilicorr"]["verify_forwards"]["eager"] > before
    assert [sync for step in steps for sync in step["syncs"]] == []


def test_a_later_sibling_sees_only_its_ancestors(served, model, cases):
    (served.folder / "script.json").write_text("[16]")
    check_later_siblings(served, model, cases[0].prompt, 40)


@pytest.mark.slow
@on_one_server
def test_a_pause_leaves_the_drafters_memory_whole(served, cases):
    """For the request itself, and for a later one that finds its tokens in the prefix cache."""
    prompt, answer = cases[0]
    with served.scripted(*[1] * 14, *[16] * 30) as paused:
        served.generate(prompt, 24)
    with served.scripted(16) as prefilled:
        served.generate(prompt + answer[:14], 10)
    with served.scripted(1) as inherited:
        served.generate(prompt, 15)
        (served.folder / "script.json").write_text("[16]")
        later = served.generate(prompt + answer[:14], 10)
    assert later["meta_info"]["cached_tokens"] > len(prompt) + 10
    assert paused[14:] == prefilled == inherited[-len(prefilled) :]


@pytest.mark.parametrize("name", ["fa3", pytest.param("flashinfer", marks=pytest.mark.matrix)])
def test_that_check_fails_if_the_graph_drops_the_mask(name, serve, model, cases):
    flags = f"{COMMON} {flags_of(name)} --cuda-graph-bs-decode 1 --speculative-num-draft-tokens 16"
    with serve(flags, ["gpu_kernels", "steps", "mask_dropped_at_capture"]) as faulty:
        with pytest.raises(AssertionError, match="logprobs differ"):
            check_later_siblings(faulty, model, cases[0].prompt, 40)
        assert faulty.generate(cases[0].prompt, 40)["output_ids"] != cases[0].answer


def syncs_of(server, cases, **settings):
    with server.scripted(*WIDTHS[::-1]), server.recording("launches") as steps:
        server.generate([case.prompt for case in cases[:3]], 16, ignore_eos=True, **settings)
    assert {step["launches"].count("replay") for step in steps} == {1, 2}
    return {sync for step in steps for sync in step["syncs"]}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1, "top_p": 0.9},
        {"temperature": 1, "top_k": 20, "min_p": 0.05, "sampling_seed": 1},
        {"temperature": 1, "sampling_seed": 1, "repetition_penalty": 1.2, "min_new_tokens": 3},
    ],
    ids=["greedy", "top-p", "seeded and filtered", "seeded and penalised"],
)
def test_a_step_never_waits_for_the_device(settings, served, cases):
    assert syncs_of(served, cases, **settings) == set()


def test_that_check_fails_if_a_step_reads_a_value(served, cases):
    (served.folder / "item").touch()
    try:
        assert syncs_of(served, cases) != set()
    finally:
        (served.folder / "item").unlink()


@pytest.mark.matrix  # CI has it on the portable backend.
def test_draws_follow_the_target(served, model, cases):
    settings = {"temperature": 1.2, "top_k": 6, "top_p": 0.9}
    with served.scripted(8, 16):
        draws, _ = draw_answers(served, model, cases, settings)
    assert fit(draws, **settings) > SIGNIFICANCE


@pytest.mark.matrix  # CI checks the accepted paths of each backend's trained families.
@pytest.mark.skipif(ON_GPU, reason="the portable backend is the CPU's")
def test_acceptance_is_the_portable_backends(served, alone, cases):
    with served.scripted(16):
        answers = [served.generate(case.prompt, len(case.answer)) for case in cases[:3]]
    assert tokens(answers) == tokens(alone("tree replayed")[:3])
    assert rounds(answers) == rounds(alone("tree replayed")[:3])


def test_blackwell_verifies_on_flashinfer_and_keeps_trtllm_for_the_rest(serve, model, cases):
    flags = f"{flags_of('trtllm_mha')} --speculative-draft-attention-backend flashinfer"
    probes = [*PROBES, "blackwell_kernels", "two_widths"]
    with serve(f"{COMMON} {flags} --cuda-graph-bs-decode 4", probes) as server:
        with server.scripted(16, 1) as steps, server.recording("launches") as watched:
            answers = server.together(cases[:5])
        assert server.state()["lilicorr"]["verify_forwards"]["replayed"] > 0
    assert_greedy(model, cases[:5], answers)
    assert any(map(took_a_later_sibling, steps))
    assert [sync for step in watched for sync in step["syncs"]] == []
    if not ON_GPU:  # Five requests run eagerly, which shows their kernels.
        tree, paused = (set(step["launches"]) for step in watched[:2])
        assert "attend_near" in tree - paused and "trtllm_decode" in paused - tree


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("fa3", "--cuda-graph-bs-decode 4 --page-size 16"),
        ("fa3", "--disable-decode-cuda-graph"),
        ("flashinfer", "--disable-decode-cuda-graph --disable-overlap-schedule"),
    ],
)
def test_other_launches(name, flags, serve, model, cases):
    with serve(f"{COMMON} {flags_of(name)} {flags}", PROBES) as server:
        with server.scripted(*WIDTHS) as steps:
            answers = server.together(cases[:3])
        assert_greedy(model, cases[:3], answers)
        assert {len(step["parents"]) for step in steps} == {1, 4, 8, 16}
