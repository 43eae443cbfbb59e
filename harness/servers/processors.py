"""Logit processors that a test's server can import."""

from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor


class Counting(CustomLogitProcessor):
    def __call__(self, logits, custom_param_list):
        (params,) = custom_param_list
        logits[0, params["tokens"][params["calls"]]] += 100
        params["calls"] += 1
        return logits
