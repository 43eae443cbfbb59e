"""The target's hidden states, where SGLang's model does not hand them all out itself."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from sglang_lilicorr.errors import LiLiCorrError

_BY_HOOKS = "Gemma3ForCausalLM"  # SGLang's own taps leave out its residual.


def tap(original: Callable[..., None], *, model: Any, **kwargs: Any) -> None:
    """Around `configure_aux_hidden_state_capture`."""
    name, ids = type(model).__name__, kwargs.get("dflash_target_layer_ids", ())
    if not kwargs["dflash_use_aux_hidden_state"]:
        original(model=model, **kwargs)
    elif name == _BY_HOOKS:
        model.capture_aux_hidden_states = True
        _append_streams(model.model, {model.model.layers[i]: sum for i in ids}, len(ids))
    elif hasattr(model, "set_dflash_layers_to_capture") or name == "Qwen2ForCausalLM":
        if name == "Qwen2ForCausalLM":  # It has Qwen3's taps, but offers them only to EAGLE3.
            model.set_dflash_layers_to_capture = model.set_eagle3_layers_to_capture
        original(model=model, **kwargs)
        stack: Any = getattr(model, "model", None)
        # Most models tap the stream on its way into the next layer, which the last layer lacks.
        if hasattr(stack, "norm") and ids[-1] == len(getattr(stack, "layers", ())) - 1:
            _append_streams(stack, {stack.norm: _residual}, len(ids))
    else:
        raise LiLiCorrError(
            f"SGLang's {name} does not hand out the hidden states that a drafter reads. "
            "Serve this model without --speculative-algorithm."
        )


def _residual(output: Any) -> Tensor | None:
    return output[1] if isinstance(output, tuple) else None


def _append_streams(stack: Any, readers: dict[nn.Module, Callable[[Any], Any]], count: int) -> None:
    """Complete the `count` taps of `stack` with what `readers` make of their modules' outputs."""
    seen: list[Tensor] = []
    for module, read in readers.items():
        module.register_forward_hook(lambda _module, _in, out, read=read: seen.append(read(out)))

    forward = stack.forward

    @functools.wraps(forward)
    def complete(*args: object, **kwargs: object) -> tuple[Tensor, list[Tensor]]:
        seen.clear()
        output = forward(*args, **kwargs)
        hidden, taps = output if isinstance(output, tuple) else (output, [])
        taps = [*taps, *seen][:count]
        seen.clear()
        return hidden, taps

    stack.forward = complete  # Prefill graphs capture this method, without the module's hooks.
