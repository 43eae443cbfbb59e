"""Stopping inside an accepted run, on SGLang's own request."""

from array import array

import pytest
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.sampling.sampling_params import SamplingParams

from sglang_lilicorr.host.compat.installed import names
from sglang_lilicorr.host.output.runs import cut

EOS = "<|im_end|>"


@pytest.mark.parametrize(
    ("run", "options", "length", "reason"),
    [
        ("a b Y c d X", {"stop": ["X", "Y"]}, 3, "Y"),
        (f"a b {EOS} c d X", {"stop": ["X"]}, 3, 2),
        (f"a X {EOS}", {"stop": ["X"]}, 2, "X"),
        ("a 1 b X", {"stop": ["X"], "stop_regex": [r"\d\w"]}, 3, r"\d\w"),
        ("a b c X", {"stop": ["X"], "max_new_tokens": 2}, 2, None),
    ],
)
def test_the_earliest_stop_wins(run, options, length, reason, smollm):
    tokenizer, params = names.get_tokenizer(smollm), SamplingParams(**options)
    params.normalize(tokenizer)
    req = Req("id", "", array("q", [1]), params, vocab_size=len(tokenizer))
    req.tokenizer = tokenizer
    req.output_ids.extend(cut(req, tokenizer.convert_tokens_to_ids(run.split())))
    req.update_finish_state()
    assert len(req.output_ids) == length
    assert req.finished_reason.to_json().get("matched") == reason
