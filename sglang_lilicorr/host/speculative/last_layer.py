"""Captures the last layer's output as an aux hidden state, in the models that cannot do so.

Those models read the residual stream on its way into the next layer, which the last layer lacks.
We read it on its way into the final norm, as SGLang's other models do. A *stack* here is the
module that holds a model's layers and its final norm.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from sglang_lilicorr.host.patching import Original, patch

Capture = Callable[[Tensor], None]

_MUSE = "MuseGlimmerModel"
# These stacks, and their subclasses, cannot capture their last layer.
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
    """Return the model's stack if `layer_id` is its last layer, and it cannot capture that."""
    for stack in model.modules():
        class_names = {
            base.__name__ for base in type(stack).__mro__ if base.__module__.startswith("sglang.")
        }
        layers = dict(stack.named_children()).get("layers")
        if "Qwen4ExpModel" in class_names:
            # This subclass has no final norm, and captures its last output in its own way.
            return None
        if class_names & _WITHOUT_LAST_LAYER and isinstance(layers, nn.ModuleList):
            depth = len(layers) * getattr(getattr(stack, "config", None), "num_loops", 1)
            # Muse Glimmer's ids name a layer's input, so its last layer's output is one further.
            last_id = depth if _MUSE in class_names else depth - 1
            return stack if layer_id == last_id else None
    return None


def hand_out_last_layer(stack: nn.Module) -> None:
    """Make the stack's aux hidden states end with its last layer's output from now on."""
    captured: list[Tensor] = []
    norm = stack.get_submodule("norm")
    if type(stack).__name__ == _MUSE:
        # Muse Glimmer calls its norm directly, and not through the function that we patch below.
        norm.register_forward_pre_hook(lambda _norm, inputs: captured.append(inputs[0].clone()))
    else:
        vars(norm)["lilicorr_capture"] = lambda stream: captured.append(stream.clone())
    append_streams(stack, captured, count=1)


def append_streams(stack: nn.Module, captured: list[Tensor], count: int) -> None:
    """Append to the stack's aux hidden states the `count` tensors that hooks put in `captured`."""
    forward = stack.forward

    @functools.wraps(forward)
    def forward_with_streams(
        *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor | Sequence[Tensor]]:
        captured.clear()
        output = forward(*args, **kwargs)
        hidden, aux_hidden = output if isinstance(output, tuple) else (output, [])
        streams = list(captured) or [hidden] * count  # An idle rank skips the final norm.
        captured.clear()
        if isinstance(aux_hidden, Tensor):  # DeepSeek packs them side by side.
            return hidden, torch.cat([aux_hidden, *streams], dim=-1)
        return hidden, [*aux_hidden, *streams]

    # A forward hook would not do: prefill graphs call this method directly, and skip the hooks.
    stack.forward = forward_with_streams


@patch(
    "layers.layer_boundary.residual.batch.final_norm",
    remove_when="Every model of SGLang's returns its last layer's output to DFlash.",
)
def _capture_at_the_final_norm(
    original: Original,
    hidden_states: object,
    forward_batch: object,
    layernorm: object,
    capture: Capture | None = None,
    **options: object,
) -> object:
    """Many models do not ask SGLang's final norm to capture its input, the last layer's output.

    A hook on the norm's module would not do, since the fused kernels bypass that module.
    """
    capture = capture or getattr(layernorm, "lilicorr_capture", None)
    return original(hidden_states, forward_batch, layernorm, capture, **options)
