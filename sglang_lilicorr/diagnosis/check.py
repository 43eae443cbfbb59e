"""The whole check, as a report that is also its JSON."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from sglang_lilicorr.checkpoint.canonical import Tensors
from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.export import export_drafter, lossless_dtype
from sglang_lilicorr.checkpoint.fit import check_fit, count_tokens, without_padding
from sglang_lilicorr.checkpoint.pretrained import pretrained_arguments
from sglang_lilicorr.checkpoint.rotation import Fitted, fit_to
from sglang_lilicorr.checkpoint.target_files import TargetFiles
from sglang_lilicorr.data import Conversation
from sglang_lilicorr.diagnosis.acceptance import accepted, by_slot, tokens_per_verify
from sglang_lilicorr.diagnosis.offline import OfflineDrafter
from sglang_lilicorr.diagnosis.search import find_repairs, repaired
from sglang_lilicorr.diagnosis.texts import Text, write_texts
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.hf_target.servable import is_servable

Report = dict[str, Any]
_WIDTHS = (4, 8, 16, 32)
_NEAR_ONE = 1.1


def check_statically(
    model_path: str, config: DrafterConfig, tensors: Tensors, trust_remote_code: bool
) -> Fitted:
    """All that needs none of the target's layers."""
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise LiLiCorrError(f"The drafter's {name} is not finite. Export or train it again.")
    try:
        target = AutoConfig.from_pretrained(**pretrained_arguments(model_path, trust_remote_code))
    except (OSError, ValueError) as error:
        raise LiLiCorrError(
            f"Cannot read the configuration of {model_path}. Give --model-path a model folder, a "
            f"GGUF file or a Hub id. transformers says: {error}"
        ) from None
    check_fit(config, target.get_text_config(), model_path)
    tokens = count_tokens(target.get_text_config())
    return fit_to(TargetFiles(model_path), *without_padding(config, tensors, tokens))


def check_acceptance(
    fitted: Fitted,
    target: Target,
    prompts: Sequence[Conversation],
    max_new_tokens: int,
    other: Fitted | None = None,
) -> Report:
    layers = [*fitted.config.target_layer_ids, *(other.config.target_layer_ids if other else ())]
    texts = write_texts(target, prompts, layers, max_new_tokens)
    repairs = find_repairs(fitted, target, texts)
    now = _measure(fitted, target, texts)
    after = _measure(repaired(fitted, repairs), target, texts) if repairs else None
    faults = [
        f"{one.name}: acceptance rises with `{one.key}` {_spelled(one.value)}." for one in repairs
    ]
    if (after or now)["chain"] < _NEAR_ONE:
        faults.append(
            "Acceptance is near one, and no known repair cures that. The drafter is probably for "
            "another model of this size, or untrained. `lilicorr train --init` adapts one."
        )
    if not is_servable(target.architecture):
        faults.append(f"SGLang hands out no hidden states of {target.architecture} to a drafter.")
    return {
        "kind": fitted.config.kind,
        "prompts": len(texts),
        "tokens": sum(len(text.tokens) - 1 - text.start for text in texts),
        "acceptance": now,
        "repairs": [repair._asdict() for repair in repairs],
        "acceptance_repaired": after,
        "acceptance_compared": other and _measure(other, target, texts),
        "faults": faults,
    }


def write_repaired(folder: Path, config: DrafterConfig, tensors: Tensors, report: Report) -> None:
    changes = {repair["key"]: repair["value"] for repair in report["repairs"]}
    export_drafter(folder, replace(config, **changes), tensors, lossless_dtype(tensors))


def load_target(model_path: str, trust_remote_code: bool) -> Target:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return Target.load(model_path, device, trust_remote_code)


def _measure(fitted: Fitted, target: Target, texts: Sequence[Text]) -> Report:
    config, drafter = fitted.config, OfflineDrafter(fitted, target)
    pairs = [(text, drafter.draft(text)) for text in texts]
    chains = [accepted(*pair, config.num_slots + 1, fanout=1) for pair in pairs]

    def tree(width: int, looks_up: bool) -> float:
        return tokens_per_verify([accepted(*pair, width, config.topk, looks_up) for pair in pairs])

    return {
        "slots": by_slot([drafts for _, drafts in pairs], chains),
        "chain": tokens_per_verify(chains),
        "widths": [
            {"width": width, "tree": tree(width, False), "with_lookup": tree(width, True)}
            for width in _WIDTHS
        ],
    }


def _spelled(value: Any) -> str:
    return str(list(value) if isinstance(value, tuple) else value).lower()
