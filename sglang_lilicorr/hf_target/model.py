"""The frozen target: any causal language model that transformers loads."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GgufConfig

from sglang_lilicorr.checkpoint.pretrained import pretrained_arguments
from sglang_lilicorr.data import Conversation, chat
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.shared_weights import SharedWeights


class Target(SharedWeights):
    """A model and its tokenizer, which hands out its aux hidden states."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model.eval().requires_grad_(False)
        self.tokenizer = tokenizer
        self.config = model.config.get_text_config()
        super().__init__(model.get_input_embeddings(), model.get_output_embeddings().weight)
        self.layers = _decoder_layers(model, self.config.num_hidden_layers)
        self.max_length: int = getattr(self.config, "max_position_embeddings", None) or 1 << 30
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = next(
            (name for name in ("cache_params", "past_key_values") if name in self._arguments), None
        )
        stops = getattr(model.generation_config, "eos_token_id", None)
        stops = [*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id]
        self.stop_tokens: frozenset[int] = frozenset(t for t in stops if t is not None)

    @classmethod
    def load(cls, path: str, device: torch.device, trust_remote_code: bool = False) -> Target:
        """Load a folder or Hub id: float32 on a CPU, the checkpoint's own type elsewhere."""
        dtype = torch.float32 if device.type == "cpu" else "auto"
        where = pretrained_arguments(path, trust_remote_code)
        dense = {"quantization_config": GgufConfig(dequantize=True)} if "gguf_file" in where else {}
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                **where,
                mistral_format=False,  # That backend lacks chat templates and added tokens.
            )
            model = AutoModelForCausalLM.from_pretrained(
                **where, **dense, dtype=dtype, device_map={"": device}
            )
        except (OSError, ValueError) as error:
            raise LiLiCorrError(
                f"Cannot load {path} as a causal language model with a tokenizer. Give "
                f"--model-path a model folder or a Hub id. transformers says: {error}"
            ) from error
        return cls(model, tokenizer)

    @property
    def architecture(self) -> str:
        return (self.model.config.architectures or [type(self.model).__name__])[0]

    def fingerprint(self) -> str:
        """Of a sample of each weight, the same whether it was loaded in 16 bits or 32."""
        samples = (p.flatten()[:: p.numel() // 61 + 1] for p in self.model.parameters())
        values = torch.cat([sample.bfloat16() for sample in samples]).float().cpu()
        return hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]

    def encode(self, messages: Conversation) -> list[int]:
        return chat.encode(self.tokenizer, messages)

    @torch.no_grad()
    def forward(
        self, tokens: torch.Tensor, layer_ids: Sequence[int], cache: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """Last logits [N, V], aux hidden states [N, T, layers * H] and the cache, if any."""
        seen: dict[nn.Module, torch.Tensor] = {}

        def keep(layer: nn.Module, _inputs: Any, output: Any) -> None:
            seen[layer] = output[0] if isinstance(output, tuple | list) else output

        options: dict[str, Any] = {}
        if self._cache_name:
            options |= {self._cache_name: cache, "use_cache": True}
        if "logits_to_keep" in self._arguments:
            options["logits_to_keep"] = 1
        hooks = [self.layers[index].register_forward_hook(keep) for index in layer_ids]
        try:
            output = self.model(input_ids=tokens, **options)
        finally:
            for hook in hooks:
                hook.remove()
        aux_hidden = [seen.get(self.layers[index], torch.empty(0)) for index in layer_ids]
        for index, stream in zip(layer_ids, aux_hidden, strict=True):
            if stream.shape != (*tokens.shape, self.config.hidden_size):
                raise LiLiCorrError(
                    f"Layer {index} of {self.architecture} does not give one hidden state for "
                    "each token of text. A drafter needs a target with one plain residual stream."
                )
        return (
            output.logits[:, -1].float(),
            torch.cat(aux_hidden, dim=-1) if aux_hidden else tokens.new_empty(*tokens.shape, 0),
            output.get(self._cache_name) if self._cache_name else None,
        )


def _decoder_layers(model: Any, count: int) -> nn.ModuleList:
    for root in (model.get_decoder(), model):
        for module in root.modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                return module
    raise LiLiCorrError(
        f"{type(model).__name__} has no list of its {count} decoder layers, so its residual "
        "stream cannot be read. A drafter needs a target with one module for each layer."
    )
