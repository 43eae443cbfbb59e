"""Wraps any causal language model that transformers loads as a frozen target."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GgufConfig

from sglang_lilicorr.checkpoint.pretrained import pretrained_arguments
from sglang_lilicorr.data import Conversation, chat
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.attention import use_decode_kernel
from sglang_lilicorr.hf_target.shared_weights import SharedWeights

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel, PreTrainedTokenizerBase

_UNLIMITED_LENGTH = 1 << 30
_CACHE_ARGUMENTS = ("cache_params", "past_key_values")
"""Mamba models take their cache under the first name, and other models under the second."""


class Target(SharedWeights):
    """Holds a frozen model and its tokenizer, and returns the aux hidden states of each forward."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model = model.eval().requires_grad_(False)
        self.tokenizer = tokenizer
        self.config = model.config.get_text_config()
        super().__init__(model.get_input_embeddings(), model.get_output_embeddings().weight)
        self.layers = _decoder_layers(model, self.config.num_hidden_layers)
        max_positions = getattr(self.config, "max_position_embeddings", None)
        self.max_length: int = max_positions or _UNLIMITED_LENGTH
        self.stop_tokens = _stop_tokens(model, tokenizer)
        self._forward_arguments = inspect.signature(model.forward).parameters
        self._cache_argument = next(
            (name for name in _CACHE_ARGUMENTS if name in self._forward_arguments), None
        )
        self.takes_padding = {"attention_mask", "position_ids"} <= self._forward_arguments.keys()

    @classmethod
    def load(
        cls,
        path: str,
        device: torch.device,
        trust_remote_code: bool = False,
        cpu_dtype: torch.dtype = torch.float32,
    ) -> Target:
        """Load a folder, a GGUF file or a Hub id. On a GPU it keeps its stored type."""
        dtype = cpu_dtype if device.type == "cpu" else "auto"
        source = pretrained_arguments(path, trust_remote_code)
        options: dict[str, object] = {"dtype": dtype, "device_map": {"": device}}
        if "gguf_file" in source:
            options["quantization_config"] = GgufConfig(dequantize=True)
        try:
            # Mistral's own tokenizer backend lacks chat templates and added tokens.
            tokenizer = AutoTokenizer.from_pretrained(**source, mistral_format=False)
            model = AutoModelForCausalLM.from_pretrained(**source, **options)
        except (OSError, ValueError) as error:
            raise LiLiCorrError(
                f"Cannot load {path} as a causal language model with a tokenizer. Give "
                f"--model-path a model folder or a Hub id. transformers says: {error}"
            ) from error
        if device.type == "cpu":
            use_decode_kernel(model)
        return cls(model, tokenizer)

    @property
    def architecture(self) -> str:
        return (self.model.config.architectures or [type(self.model).__name__])[0]

    def fingerprint(self) -> str:
        """Hash a sample of each weight. Loading in bfloat16 or float32 gives the same result."""
        weights = (parameter.flatten() for parameter in self.model.parameters())
        samples = (weight[:: len(weight) // 61 + 1] for weight in weights)
        values = torch.cat([sample.bfloat16() for sample in samples]).float().cpu()
        return hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]

    def encode(self, messages: Conversation) -> list[int]:
        return chat.encode(self.tokenizer, messages)

    @torch.no_grad()
    def forward(
        self,
        tokens: torch.Tensor,
        layer_ids: Sequence[int],
        cache: Cache | None = None,
        padding: torch.Tensor | None = None,
        logits_to_keep: int = 1,
    ) -> tuple[torch.Tensor, torch.Tensor, Cache | None]:
        """Run the model on `tokens` [N, T], which continue `cache`.

        `padding` [N] counts the unused places at the start of each of the cache's rows.

        Return the last positions' logits [N, logits_to_keep, V], the outputs of the layers
        `layer_ids` side by side [N, T, layers * H], and the updated cache, which is None if the
        model keeps none.
        """
        layer_outputs: dict[nn.Module, torch.Tensor] = {}

        def record(
            layer: nn.Module, _inputs: object, output: torch.Tensor | tuple[torch.Tensor, ...]
        ) -> None:
            layer_outputs[layer] = output[0] if isinstance(output, tuple | list) else output

        options: dict[str, object] = {}
        if self._cache_argument:
            options[self._cache_argument] = cache
            options["use_cache"] = True
        if "logits_to_keep" in self._forward_arguments:
            options["logits_to_keep"] = logits_to_keep
        if cache is not None and padding is not None:
            places = torch.arange(cache.get_seq_length() + tokens.shape[1], device=tokens.device)
            positions = places - padding[:, None]
            options["attention_mask"] = positions >= 0
            options["position_ids"] = positions[:, -tokens.shape[1] :]
        hooks = [self.layers[index].register_forward_hook(record) for index in layer_ids]
        try:
            output = self.model(input_ids=tokens, **options)
        finally:
            for hook in hooks:
                hook.remove()
        aux_hidden = [layer_outputs.get(self.layers[index], torch.empty(0)) for index in layer_ids]
        for index, hidden in zip(layer_ids, aux_hidden, strict=True):
            if hidden.shape != (*tokens.shape, self.config.hidden_size):
                raise LiLiCorrError(
                    f"Layer {index} of {self.architecture} does not give one hidden state for "
                    "each token of text. A drafter needs a target with one plain residual stream."
                )
        return (
            output.logits[:, -logits_to_keep:],
            torch.cat(aux_hidden, dim=-1) if aux_hidden else tokens.new_empty(*tokens.shape, 0),
            output.get(self._cache_argument) if self._cache_argument else None,
        )


def _stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    configured = getattr(model.generation_config, "eos_token_id", None)
    if not isinstance(configured, list):
        configured = [configured]
    return frozenset(token for token in (*configured, tokenizer.eos_token_id) if token is not None)


def _decoder_layers(model: PreTrainedModel, count: int) -> nn.ModuleList:
    """Find the list of decoder layers by its length, since its name differs between models."""
    for root in (model.get_decoder(), model):
        for module in root.modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                return module
    raise LiLiCorrError(
        f"{type(model).__name__} has no list of its {count} decoder layers, so its residual "
        "stream cannot be read. A drafter needs a target with one module for each layer."
    )
