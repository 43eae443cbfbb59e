"""Whether the tensors of a weight update are the target's, by their names and shapes.

SGLang's loaders take each tensor whose name they can match, skip the rest, and report success. A
drafter's layers have the names of a Qwen3 model's, so they would overwrite the target's first ones.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from sglang_lilicorr.checkpoint.canonical import marks_a_drafter
from sglang_lilicorr.checkpoint.tensors import Shapes
from sglang_lilicorr.errors import LiLiCorrError

# Trainers and versions of transformers put one model's tensors under different prefixes.
_WRAPPERS = re.compile(r"^((model|language_model|llm|backbone|thinker|transformer)\.)+")
# Every target has a prefix before these names, and published drafters have none.
_DRAFTERS_SPELLING = ("layers.", "norm.", "embed_tokens.")
_LAYER = re.compile(r"^layers\.\d+")
# Experts come one by one or stacked, so they count as one tensor.
_EXPERTS = re.compile(r"\.experts\..*")
# What a quantised layer or RoPE may store besides the tensors that the target started from.
_COMPANION = re.compile(
    r"\.(\w*(scale|zero)\w*|qweight|g_idx|weight_(packed|shape|g_idx)|rotary_emb\.\w+)$"
)
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# No rank holds only a slice of these, so a parameter's shape is the checkpoint's.
_UNSPLIT = re.compile(r"(layers\.\d+\.input_layer)?norm\.weight")
# SGLang neither fuses nor renames these, and gives each rank a share of their columns.
_SPLIT_INPUTS = re.compile(r"layers\.\d+\.(mlp\.down_proj|self_attn\.o_proj)\.weight")
_EMBEDDING, _NORM, _LM_HEAD = "embed_tokens", "norm", "lm_head"


class TargetTensors:
    """The tensors that a served target is known to have.

    `stored` are those of the checkpoint that it started from, and are empty if it had none, as
    under `--load-format dummy`. `parameters` are SGLang's own, which are fused and split by rank.
    `dense_ranks` is the number of ranks, or 0 if the parameters are quantised.
    """

    def __init__(
        self, stored: Shapes, parameters: Shapes, is_tied: bool, dense_ranks: int = 0
    ) -> None:
        self._stored = stored
        self._parameters = parameters
        self._shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        for name, shape in stored.items():
            self._shapes[_unwrapped(name)].add(_squeezed(shape))
        for name, shape in parameters.items():
            if _UNSPLIT.fullmatch(_unwrapped(name)):
                self._shapes[_unwrapped(name)].add(_squeezed(shape))
        # Without a checkpoint, these give the sizes of the MLP and of the attention.
        shares = [count for count in range(1, dense_ranks + 1) if dense_ranks % count == 0]
        self._split_inputs = {
            _unwrapped(name): {(shape[0], shape[1] * count) for count in shares}
            for name, shape in parameters.items()
            if not stored and len(shape) == 2 and _SPLIT_INPUTS.fullmatch(_unwrapped(name))
        }

        loaded = {key for name in parameters for key in _unfused(_key(name))}
        checkpointed = {_key(name) for name in stored}
        self._keys = loaded | checkpointed | {f"{_LM_HEAD}.weight"}
        self._modules = {module for key in self._keys for module in _modules_above(key)}
        self._required = _parts(loaded) & _parts(checkpointed) if stored else _layers(loaded)
        if is_tied:
            self._required.discard(_LM_HEAD)

    def check(self, shapes: Shapes) -> None:
        """Raise unless each tensor is the target's. They may be any part of it."""
        faults = [fault for name, shape in shapes.items() if (fault := self._fault(name, shape))]
        _refuse("These are not the target's weights", faults)

    def check_whole(self, shapes: Shapes) -> None:
        """Raise unless this is a checkpoint of the whole target."""
        self.check(shapes)
        found = _parts(map(_key, shapes))
        matrices = (_key(name) for name, shape in shapes.items() if len(_squeezed(shape)) > 1)
        without_a_matrix = _layers(self._required) - _layers(matrices)
        missing = sorted(self._required - found | without_a_matrix)
        _refuse("This is not the whole target", [f"{part} is missing" for part in missing])

    def check_parameters(self, shapes: Shapes) -> None:
        """Raise unless each tensor can be copied as it is into the parameter of its name."""
        faults = [
            f"it has no parameter {name} of shape {list(shape)}"
            for name, shape in shapes.items()
            if name not in self._parameters or _squeezed(self._parameters[name]) != _squeezed(shape)
        ]
        _refuse("These are not the target's weights", faults)

    def check_for_a_drafter(self, names: Iterable[str]) -> None:
        """All that can be checked of tensors that a user's own loader will rename or reshape."""
        faults = [f"{name} is a drafter's" for name in names if marks_a_drafter(name)]
        _refuse("These are not the target's weights", faults)

    def _fault(self, name: str, shape: tuple[int, ...]) -> str | None:
        is_known = name in self._stored or name in self._parameters
        if not is_known and (marks_a_drafter(name) or name.startswith(_DRAFTERS_SPELLING)):
            return f"{name} is named as a drafter's"
        wanted = self._shapes.get(_unwrapped(name))
        if wanted and _squeezed(shape) not in wanted:
            return f"{name} has shape {list(shape)}, not {list(min(wanted))}"
        split = self._split_inputs.get(_unwrapped(name))
        if split and shape not in split:
            return f"{name} has shape {list(shape)}, not {list(max(split))}"
        return None if self._has_place_for(_key(name)) else f"the target has no {name}"

    def _has_place_for(self, key: str) -> bool:
        if key in self._keys:
            return True
        if key.startswith("rotary_emb."):
            return True
        if _COMPANION.search(key) and _COMPANION.sub("", key) in self._modules:
            return True
        if self._stored:
            return False
        # Without a checkpoint to go by, allow for the names that SGLang's loader changes.
        layer = _LAYER.match(key)
        outermost = layer[0] if layer else key.partition(".")[0]
        return outermost in self._modules or "embed" in outermost


def _refuse(verdict: str, faults: list[str]) -> None:
    if faults:
        more = f"; and {len(faults) - 4} more" if len(faults) > 4 else ""
        raise LiLiCorrError(
            f"{verdict}: {'; '.join(faults[:4])}{more}. Send weights of the model that the server "
            "started with, or a drafter's folder to /update_weights_from_disk."
        )


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _key(name: str) -> str:
    """One spelling for the names that different tools give the same tensor."""
    return _EXPERTS.sub(".experts.weight", _unwrapped(name))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _unfused(key: str) -> Iterator[str]:
    yield key
    for fused, parts in _FUSED.items():
        yield from (key.replace(fused, part) for part in parts if fused in key)


def _modules_above(key: str) -> Iterator[str]:
    while key := key.rpartition(".")[0]:
        yield key


def _layers(keys: Iterable[str]) -> set[str]:
    return {layer[0] for key in keys if (layer := _LAYER.match(key))}


def _parts(keys: Iterable[str]) -> set[str]:
    """The layers of a language model, the modules in them, and the model's two ends."""
    parts = set()
    for key in keys:
        module = key if key.endswith(".bias") else key.rpartition(".")[0]
        if layer := _LAYER.match(key):
            parts.add(layer[0])
            if key.endswith((".weight", ".bias", ".weight_packed", ".qweight")):
                parts.add(module)
        elif module in (_EMBEDDING, _NORM, _LM_HEAD):
            parts.add(module)
    return parts
