"""The last layer's output as an aux hidden state, for the models that cannot hand it out.

They read the residual stream on its way into the next layer, and the last layer has none. We read
it on its way into the final norm, as SGLang's other models do.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from sglang_lilicorr.host.patching import Original, patch

Capture = Callable[[Tensor], None]

_MUSE = "MuseGlimmerModel"
# These stacks of layers, and their subclasses.
_WITHOUT_LAST_LAYER = {
    "DeepseekV2Model",
    "Glm4MoeLiteModel",
    "Glm5NextModel",
    "Llama4Model",
    "LlamaModel",
    "NanbeigeModel",
    "Qwen2Model",
    "Qwen2MoeModel",
    "Qwen3NextModel",
    "Qwen3_5ForCausalLM",
    _MUSE,
}


def stack_that_misses(model: nn.Module, layer_id: int) -> nn.Module | None:
    """The model's stack of layers, if `layer_id` is its last and it cannot hand that one out."""
    for stack in model.modules():
        kinds = {
            one.__name__ for one in type(stack).__mro__ if one.__module__.startswith("sglang.")
        }
        layers = dict(stack.named_children()).get("layers")
        if "Qwen4ExpModel" in kinds:  # It has no final norm, and a last output of its own.
            return None
        if kinds & _WITHOUT_LAST_LAYER and isinstance(layers, nn.ModuleList):
            depth = len(layers) * getattr(getattr(stack, "config", None), "num_loops", 1)
            # Muse Glimmer's ids name a layer's input, so its last layer's output is one further.
            return stack if layer_id == depth - (_MUSE not in kinds) else None
    return None


def hand_out_last_layer(stack: nn.Module) -> None:
    """From now on, the stack's aux hidden states end with its last layer's output."""
    seen: list[Tensor] = []
    norm = stack.get_submodule("norm")
    if type(stack).__name__ == _MUSE:  # It calls its norm directly.
        norm.register_forward_pre_hook(lambda _norm, inputs: seen.append(inputs[0].clone()))
    else:
        vars(norm)["lilicorr_capture"] = lambda stream: seen.append(stream.clone())
    append_streams(stack, seen, count=1)


def append_streams(stack: nn.Module, seen: list[Tensor], count: int) -> None:
    """Add to the stack's aux hidden states the `count` that hooks put in `seen` in each forward."""
    forward = stack.forward

    @functools.wraps(forward)
    def complete(*args: object, **kwargs: object) -> tuple[Tensor, Tensor | Sequence[Tensor]]:
        seen.clear()
        output = forward(*args, **kwargs)
        hidden, aux_hidden = output if isinstance(output, tuple) else (output, [])
        streams = list(seen) or [hidden] * count  # An idle rank skips the final norm.
        seen.clear()
        if isinstance(aux_hidden, Tensor):  # DeepSeek packs them side by side.
            return hidden, torch.cat([aux_hidden, *streams], dim=-1)
        return hidden, [*aux_hidden, *streams]

    stack.forward = complete  # Prefill graphs capture this method, without the module's hooks.


@patch(
    "layers.layer_boundary.residual.batch.final_norm",
    remove_when="Every model hands out its last layer's output to DFlash.",
)
def _capture_at_the_final_norm(
    original: Original,
    hidden_states: object,
    forward_batch: object,
    layernorm: object,
    capture: Capture | None = None,
    **options: object,
) -> object:
    """These models pass it no `capture`. A hook on the norm would miss the fused kernels' path."""
    capture = capture or getattr(layernorm, "lilicorr_capture", None)
    return original(hidden_states, forward_batch, layernorm, capture, **options)
