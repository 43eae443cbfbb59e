"""The rule file, and the filters of sampling."""

import pytest
import torch

from sglang_lilicorr.diffusion.block import Sampling
from sglang_lilicorr.diffusion.rule_file import read_rule_file
from sglang_lilicorr.diffusion.sampling import draw, filtered
from sglang_lilicorr.errors import LiLiCorrError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["# mine\r\n\r\ngamma: 0.05\r\n", "gamma: 5e-2", '{"gamma": 0.05}']
)
def test_a_rule_file_reads_as_people_save_it(text, encoding, tmp_path):
    (tmp_path / "rule.yaml").write_bytes(text.encode(encoding))
    assert read_rule_file(str(tmp_path / "rule.yaml")) == {"gamma": 0.05}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"low: 0.1\nlow: 0.2", "line 2 repeats 'low'"),
        (b"threshold:0.9", "not keys and values"),
        (b"low: [", "not valid YAML"),
        (b"low: \xff", "not valid YAML"),
        (None, "cannot be read"),
    ],
)
def test_a_broken_rule_file_says_why(content, message, tmp_path):
    if content:
        (tmp_path / "rule.yaml").write_bytes(content)
    with pytest.raises(LiLiCorrError, match=message):
        read_rule_file(str(tmp_path / "rule.yaml"))


LOGITS = torch.tensor([[0.15, 9.0, 0.5, 0.05, 0.3]]).log()  # Token 1 is the mask.


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ({}, [0, 2, 3, 4]),
        ({"top_k": 2}, [2, 4]),
        ({"top_p": 0.79}, [2, 4]),
        ({"top_p": 0.81}, [0, 2, 4]),
        ({"min_p": 0.29}, [0, 2, 4]),
        ({"min_p": 0.29, "temperature": 0.5}, [2, 4]),
        ({"top_k": 2, "top_p": 0.55}, [2, 4]),
    ],
)
def test_filters_keep_the_right_tokens(filters, kept):
    assert (filtered(LOGITS, 1, Sampling(0, **filters))[0] > 0).nonzero().flatten().tolist() == kept


def test_a_seeded_text_stays_as_released():
    assert draw(LOGITS.expand(12, -1), 1, Sampling(3, top_p=0.9), (8, 2)).tolist() == [
        0,
        2,
        4,
        2,
        2,
        2,
        4,
        2,
        4,
        4,
        4,
        4,
    ]


def test_draws_have_the_tokens_probabilities_and_each_moment_its_own():
    first, second = (draw(LOGITS.expand(20_000, -1), 1, Sampling(3), (0, step)) for step in (0, 1))
    assert (first.bincount() / 20_000).tolist() == pytest.approx(
        [0.15, 0, 0.5, 0.05, 0.3], abs=0.01
    )
    assert (first == second).float().mean() == pytest.approx(0.365, abs=0.01)
