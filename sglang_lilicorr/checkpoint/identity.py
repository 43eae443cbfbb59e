"""Which drafter this is, and whether another one projects the same KV."""

import hashlib
import re
from collections.abc import Mapping

from torch import Tensor

from sglang_lilicorr.checkpoint.config import LAGUNA, DrafterConfig

_CONTEXT = r"(fc|hidden_norm|aux_hidden_norms)\..*|.*\.self_attn\.([kv]_proj|k_norm|kv_\w+)\..*"
_SAMPLES = 1021


def affects_kv(name: str, config: DrafterConfig) -> bool:
    """Whether this tensor lies between the aux hidden states and the draft's KV."""
    is_normed_again = config.family == LAGUNA and ".input_layernorm." in name
    return is_normed_again or re.fullmatch(_CONTEXT, name) is not None


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Of a sample of each. Training changes nearly every value."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        sample = tensor.flatten()[:: tensor.numel() // _SAMPLES | 1]
        digest.update(name.encode() + sample.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def kv_fingerprint(config: DrafterConfig, tensors: Mapping[str, Tensor]) -> str:
    return fingerprint({name: one for name, one in tensors.items() if affects_kv(name, config)})
