"""Reads a diffusion request's options. Each one is either honoured or named in a refusal."""

from typing import cast

import torch
from sglang.srt.layers.sampler import SGLANG_RETURN_ORIGINAL_LOGPROB
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import get_exec, get_serving

import dllm_algorithms
from sglang_lilicorr.diffusion.block import RequestOptions, Sampling, WantedLogprobs
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.diffusion.constraints import take_constraint
from sglang_lilicorr.host.launch.diffusion_config import edit_tokens_for
from sglang_lilicorr.host.sampling.grammar_fields import GRAMMAR_FIELDS
from sglang_lilicorr.host.scheduler.requests import refused_options

# Besides a rule's options, a request's `custom_params` may hold these two keys.
RULE_KEY = "dllm_algorithm"
STEPS_KEY = "return_dllm_steps"
# SGLang 1.0.1 adds this key for a router's header. Its other keys begin with two underscores.
_PEER_KEY = "supernode_peer"
_ALSO_REFUSED = ("custom_logit_processor", "input_embeds", "positional_embed_overrides")
# The sampling parameters that a diffusion model cannot honour, with the values that turn them off.
_NEUTRAL_VALUES: dict[str, object] = {
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
}
# With "none", SGLang itself refuses a request that has a grammar.
_GRAMMAR_BACKENDS = ("xgrammar", "llguidance", "none")


def why_refused(req: Req) -> str | None:
    """Return the error message for a request that we cannot serve, or else None."""
    params = req.sampling_params
    names = [name for name, neutral in _NEUTRAL_VALUES.items() if getattr(params, name) != neutral]
    if req.logprob.token_ids_logprob and params.max_new_tokens == 0:
        names.append("scoring a prompt")
    if names:
        return _cannot_honour(names)
    backend = get_exec().kernel.grammar_backend
    grammars = [name for name in GRAMMAR_FIELDS if getattr(params, name) is not None]
    if grammars and backend not in _GRAMMAR_BACKENDS:
        return (
            f"A diffusion model cannot honour {grammars[0]} under --grammar-backend {backend}. "
            "Start the server with xgrammar or llguidance."
        )
    if type(_user_params(req).get(STEPS_KEY, False)) is not bool:
        return f"custom_params: {STEPS_KEY} must be true or false."
    try:
        edit_tokens_for(_rule_of(req), req.dllm_config, req.vocab_size)
    except dllm_algorithms.RuleError as error:
        return f"custom_params: {error} {RULE_KEY} and {STEPS_KEY} are valid keys too."
    except LiLiCorrError as error:
        return f"custom_params: {error}"
    return None


def why_refused_early(_scheduler: Scheduler, req: TokenizedGenerateReqInput) -> str | None:
    """Refuse the options that SGLang acts on, or drops, before it calls `why_refused`."""
    also_refused = [name for name in _ALSO_REFUSED if getattr(req, name) is not None]
    names = refused_options(req) + also_refused
    if req.session_params is not None and req.session_params.id is not None:
        names.append("session_params")
    if names:
        return _cannot_honour(names)
    if req.return_logprob and 0 <= req.logprob_start_len < len(req.input_ids):
        return (
            "A diffusion model has no logprobs for a prompt's tokens. Leave out logprob_start_len "
            "or echo, to get those of the answer."
        )
    return None


def _cannot_honour(names: list[str]) -> str:
    return (
        f"A diffusion model reveals a block's tokens in no fixed order, and cannot honour "
        f"{', '.join(names)}. Leave that out of the request. If the request did not set it, it "
        "comes from the model's generation_config.json, which --sampling-defaults openai turns "
        "off."
    )


def options_of(req: Req, default_seed: int) -> RequestOptions:
    """Translate the options of a request that was not refused into those of the diffusion step."""
    params = req.sampling_params
    sampling = None
    if params.top_k != 1:
        sampling = Sampling(
            seed=default_seed if params.sampling_seed is None else params.sampling_seed,
            temperature=params.temperature,
            top_k=params.top_k if params.top_k < req.vocab_size else None,
            top_p=params.top_p,
            min_p=params.min_p,
        )
    bias = None
    if params.logit_bias:
        tokens = torch.tensor([int(token) for token in params.logit_bias])
        bias = tokens, torch.tensor(list(params.logit_bias.values()), dtype=torch.float32)
    logprobs = None
    if req.return_logprob:
        # As in plain decoding, a sampled request's logprobs are by default after the temperature.
        is_scaled = sampling and not SGLANG_RETURN_ORIGINAL_LOGPROB
        logprobs = WantedLogprobs(
            top=req.logprob.top_logprobs_num,
            tokens=req.logprob.token_ids_logprob or (),
            temperature=params.temperature if is_scaled else 1.0,
        )
    rule = _rule_of(req)
    edit_tokens = edit_tokens_for(rule, req.dllm_config, req.vocab_size)
    constraint = take_constraint(req, edit_tokens)
    return RequestOptions(rule, sampling, bias, logprobs, edit_tokens, constraint)


def wants_steps(req: Req) -> bool:
    """Whether the request asks for the step at which each of its tokens was written."""
    return bool(_user_params(req).get(STEPS_KEY))


def _rule_of(req: Req) -> dllm_algorithms.Rule:
    """Build the request's rule. If that is the server's rule, it inherits the server's options."""
    server = req.dllm_config
    options = _user_params(req)
    options.pop(STEPS_KEY, None)
    if get_serving().enable_strict_thinking:
        options.pop("thinking_budget", None)  # SGLang has given it to the request's grammar.
    # `create` refuses any value that is not the name of a rule.
    name = cast(str, options.pop(RULE_KEY, server.algorithm))
    inherited = server.algorithm_config if name == server.algorithm else {}
    return dllm_algorithms.create(name, inherited | options)


def _user_params(req: Req) -> dict[str, object]:
    """Return a copy of `custom_params` without the keys that SGLang itself has added."""
    given = req.sampling_params.custom_params or {}
    return {key: given[key] for key in given if not key.startswith("__") and key != _PEER_KEY}
