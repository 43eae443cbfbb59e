"""Recurrent layers on a tree: the closed form against one token at a time, and the kernels."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from harness.kernels.recurrent_cases import KINDS, QWEN35_27B, Case, state_bytes
from sglang_lilicorr.cpu.recurrent import convolve, decode
from sglang_lilicorr.kernels.recurrence import RecurrenceInputs, terms_of
from sglang_lilicorr.kernels.state_commit import commit_states

ONLY = torch.tensor([0])


def walk(case, request, path, layer=0):
    """The last outputs, and the window and the state, after these nodes in turn."""
    rows = request * case.parents.shape[1] + path
    slot = case.slots[request]
    window, state = (pool[layer, slot][None].clone() for pool in case.pool[:2])
    tokens = RecurrenceInputs(*(x if x is None else x[rows] for x in case.tokens))
    answer = decode(terms_of(tokens, case.rule), state, ONLY, None)[-1]
    if case.rule.skip is not None:
        answer += case.rule.skip[:, None] * tokens.values[-1]
    mixed = convolve(case.inputs[rows].T[None], case.filter, window, ONLY)[0, :, -1]
    return (answer, mixed), (window[0], state[0])


@settings(max_examples=30)
@given(kind=st.sampled_from(KINDS), width=st.integers(2, 20), seed=st.integers(0, 99))
def test_each_node_gets_what_its_own_path_gives(kind, width, seed):
    torch.manual_seed(seed)
    case = Case(kind, 2, width, taps=3 + seed % 2)
    answers, mixed = case.scan(), case.convolve()
    for node in range(width):
        expected, _ = walk(case, 1, case.path(1, node))
        assert_close((answers[width + node], mixed[width + node]), expected, atol=2e-3, rtol=2e-3)


@settings(max_examples=30)
@given(kind=st.sampled_from(KINDS), width=st.integers(2, 9), start=st.integers(0, 9))
def test_the_commit_leaves_the_paths_state_and_the_one_at_the_last_boundary(kind, width, start):
    torch.manual_seed(start)
    case = Case(kind, 1, width)
    path = case.path(0, width - 1)
    before = (start + len(path)) // 4 * 4 - start
    expected = [walk(case, 0, path, 1)[1], [pool[1, 2].clone() for pool in case.pool[:2]]]
    if before > 0:
        expected[1] = walk(case, 0, path[:before], 1)[1]
    case.scan(layer=1), case.convolve(layer=1)
    case.commit(commit_states, torch.tensor([start]))
    left = [[pool[1, slot] for pool in case.pool[:2]] for slot in (1, 2)]
    assert_close(left, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.slow
def test_the_kernels_equal_their_twins_and_sglangs_under_the_interpreter(pytestconfig):
    script = """
import contextlib, torch
from harness.kernels.recurrent_cases import KINDS, Sizes, check_against_sglang, check_against_twins
for kind, width, taps in zip([*KINDS, KINDS[0]], (20, 5, 2, 12, 1), (4, 4, 3, 4, 4)):
    check_against_twins(kind, 3, width, taps=taps)
torch.cpu.device = contextlib.nullcontext  # SGLang selects a GPU.
for kind in KINDS:
    check_against_sglang(kind, Sizes(1, 2, 16, 16, 1))
"""
    env, root = os.environ | {"TRITON_INTERPRET": "1"}, pytestconfig.rootpath
    result = subprocess.run([sys.executable, "-c", script], env=env, cwd=root, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_qwen35_27b_needs_at_most_4_gib_where_sglangs_scheme_needs_216():
    each_node, ours = state_bytes(QWEN35_27B, requests=48, width=32)
    assert (each_node, ours <= 4 * 2**30) == (216 * 2**30, True)
