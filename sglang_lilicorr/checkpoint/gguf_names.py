"""Maps the names in llama.cpp's `dflash` architecture to the public ones."""

ARCHITECTURE = "dflash"
MASK_KEY = "tokenizer.ggml.mask_token_id"

KEYS = {
    "block_size": "block_size",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "attention.value_scale": "attention_value_scale",
    "rope.freq_base": "rope_theta",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    "final_logit_softcapping": "final_logit_softcapping",
    "sample_from_anchor": "sample_from_anchor",
    "conv_kernel_size": "conv_kernel_size",
    "conv_group_size": "conv_group_size",
    "selector_rank": "selector_rank",
    "selector_top_k": "selector_top_k",
}
"""Maps GGUF's metadata keys, without their prefix `dflash.`, to the keys of config.json."""
ROPE_KEYS = {
    "rope.dimension_count": "rope_dim",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
"""Maps GGUF's metadata keys to those inside config.json's `rope_parameters`."""

_TOP_LEVEL_TENSORS = {
    "fc.weight": "fc.weight",
    "enc.output_norm.weight": "hidden_norm.weight",
    "output_norm.weight": "norm.weight",
    "token_embd.weight": "embed_tokens.weight",
    "output.weight": "lm_head.weight",
    "d2t": "d2t",
    "selector_predecessor.weight": "candidate_selector.predecessor_codebook",
    "selector_successor.weight": "candidate_selector.successor_codebook",
    "selector_hidden.weight": "candidate_selector.hidden_projection.weight",
    "markov_w1.weight": "markov_head.markov_w1.weight",
    "markov_w2.weight": "markov_head.markov_w2.weight",
    "conf_proj.weight": "confidence_head.proj.weight",
    "conf_proj.bias": "confidence_head.proj.bias",
}
_LAYER_TENSORS = {
    "attn_norm.weight": "input_layernorm.weight",
    "attn_q.weight": "self_attn.q_proj.weight",
    "attn_k.weight": "self_attn.k_proj.weight",
    "attn_v.weight": "self_attn.v_proj.weight",
    "attn_output.weight": "self_attn.o_proj.weight",
    "attn_q_norm.weight": "self_attn.q_norm.weight",
    "attn_k_norm.weight": "self_attn.k_norm.weight",
    "attn_sinks.weight": "self_attn.attention_sink_bias",
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj.weight": "attention_conv.kernel_projection.weight",
    "ffn_norm.weight": "post_attention_layernorm.weight",
    "ffn_gate.weight": "mlp.gate_proj.weight",
    "ffn_up.weight": "mlp.up_proj.weight",
    "ffn_down.weight": "mlp.down_proj.weight",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj.weight": "mlp_conv.kernel_projection.weight",
}


def public_name(name: str) -> str:
    """Return a GGUF tensor's public name. An unknown name is kept, for the check to report."""
    match name.split(".", 2):
        case ["blk", layer, rest] if rest in _LAYER_TENSORS:
            return f"layers.{layer}.{_LAYER_TENSORS[rest]}"
    return _TOP_LEVEL_TENSORS.get(name, name)


def gguf_name(name: str) -> str | None:
    """Return a public tensor's name in GGUF, or None if llama.cpp has no such tensor."""
    match name.split(".", 2):
        case ["layers", layer, rest]:
            found = _key_of(_LAYER_TENSORS, rest)
            return None if found is None else f"blk.{layer}.{found}"
    return _key_of(_TOP_LEVEL_TENSORS, name)


def _key_of(table: dict[str, str], wanted: str) -> str | None:
    return next((key for key, value in table.items() if value == wanted), None)
