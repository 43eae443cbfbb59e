"""This module adds keys to a request's `custom_params`, where the scheduler reads our options."""

import secrets
from collections.abc import Callable

from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.runtime_context import get_spec

from sglang_lilicorr.speculative import groups, switch

CustomParams = dict[str, object]
SamplingParams = dict[str, object]


def restore(manager: TokenizerManager, obj: GenerateReqInput, of_body: object) -> None:
    """Add the options in an HTTP body's own `custom_params`, which most routes drop."""
    if not isinstance(of_body, dict):
        return
    if get_spec().speculative_algorithm:
        options = {key: of_body[key] for key in (groups.KEY, switch.KEY) if key in of_body}
        default = (_preferred_of(manager) or {}) | options
    else:
        # On a diffusion server every key is ours, and a rule refuses another rule's options.
        options = default = of_body
    if options:
        _change_each_prompt(obj, lambda params: {"custom_params": default} | params)
        edit(manager, obj, lambda custom: options | custom)


def group_answers(manager: TokenizerManager, obj: GenerateReqInput) -> None:
    """Make the `n` answers to one prompt a lookup group, under a name that nobody can guess."""
    if get_spec().speculative_algorithm and (obj.sampling_params.get("n") or 1) > 1:
        edit(manager, obj, lambda custom: custom | {groups.PROMPT_KEY: secrets.token_hex()})


def edit(
    manager: TokenizerManager,
    obj: GenerateReqInput,
    change: Callable[[CustomParams], CustomParams],
) -> None:
    """Replace each prompt's `custom_params` by what `change` makes of them.

    A prompt without any starts from those of --preferred-sampling-params, which ours would
    otherwise displace. Malformed parameters stay as they are, so that the checks can refuse them.
    """
    preferred = _preferred_of(manager)

    def edited(params: SamplingParams) -> SamplingParams:
        custom = params.get("custom_params", preferred) or {}
        if not isinstance(custom, dict) or (changed := change(custom)) == custom:
            return params
        return params | {"custom_params": changed}

    _change_each_prompt(obj, edited)


def _change_each_prompt(
    obj: GenerateReqInput, change: Callable[[SamplingParams], SamplingParams]
) -> None:
    """A batch may have one set of sampling parameters, or a list with one for each prompt."""

    def changed(params: object) -> object:
        return change(params) if isinstance(params, dict) else params

    given = obj.sampling_params
    is_list = isinstance(given, list)
    obj.sampling_params = [*map(changed, given)] if is_list else changed(given or {})


def _preferred_of(manager: TokenizerManager) -> CustomParams | None:
    return (manager.preferred_sampling_params or {}).get("custom_params")
