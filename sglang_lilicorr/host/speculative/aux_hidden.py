"""The target's hidden states, where SGLang's model does not hand them all out itself."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from sglang_lilicorr.checkpoint.config import MUSE
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.launch.config import process_config
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.speculative import last_layer

_BY_HOOKS = "Gemma3ForCausalLM"  # SGLang's own leave out its residual.
_FOR_OTHERS = {  # These offer them only to another algorithm.
    "Qwen2ForCausalLM": "set_eagle3_layers_to_capture",
    "KimiLinearForCausalLM": "set_dspark_layers_to_capture",
}


@patch(
    "model_executor.model_runner.configure_aux_hidden_state_capture",
    remove_when="These models hand out every layer's output to DFlash.",
)
def _hand_out(original: Original, *, model: Any, **kwargs: Any) -> None:
    """Some models offer DFlash no aux hidden states, and few their last layer's."""
    if type(model).__name__ == "Llama4ForConditionalGeneration":
        model = model.language_model
    name, ids = type(model).__name__, kwargs.get("dflash_target_layer_ids", ())
    if not kwargs["dflash_use_aux_hidden_state"]:
        original(model=model, **kwargs)
    elif name == _BY_HOOKS:
        model.capture_aux_hidden_states = True
        _read_by_hooks(model.model, [model.model.layers[i] for i in ids])
    elif hasattr(model, "set_dflash_layers_to_capture") or name in _FOR_OTHERS:
        if name in _FOR_OTHERS:
            model.set_dflash_layers_to_capture = getattr(model, _FOR_OTHERS[name])
        if stack := last_layer.stack_that_misses(model, ids[-1]):
            kwargs["dflash_target_layer_ids"] = ids[:-1]
            last_layer.hand_out_last_layer(stack)
        original(model=model, **kwargs)
    else:
        raise LiLiCorrError(
            f"SGLang's {name} does not hand out the hidden states that a drafter reads. "
            "Serve this model without --speculative-algorithm."
        )


def _read_by_hooks(stack: nn.Module, layers: list[nn.Module]) -> None:
    """Each of these layers returns its output and the residual, whose sum is the stream."""
    seen: list[Tensor] = []
    for layer in layers:
        layer.register_forward_hook(
            lambda _layer, _inputs, output: seen.append(output[0] + output[1])
        )
    last_layer.append_streams(stack, seen, len(layers))


@patch(
    "model_executor.model_runner_components.spec_aux_hidden_state._map_muse_target_layer_ids",
    remove_when="Muse Glimmer counts its layers as the other targets do.",
)
def _count_as_muse_does(original: Original, *, draft_hf_config: object, **kwargs: object) -> object:
    """SGLang goes by the drafter's class. Only plain DFlash drafters name that target's inputs."""
    drafter = process_config().drafter
    name = "DFlashDraftModel" if drafter.kind == "DFlash" and drafter.family != MUSE else MUSE
    return original(draft_hf_config=SimpleNamespace(architectures=[name]), **kwargs)


@patch(
    "speculative.spec_utils.spec_need_hidden_states",
    remove_when="SGLang asks the algorithm, not its name.",
)
def _relay_none(_original: Original) -> bool:
    """SGLang relays hidden states between steps, and exempts the DFlash family only by name."""
    return False
