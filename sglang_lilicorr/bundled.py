"""Finds the drafter that ships inside the package, for the one target that it was trained on.

The target is recognised by its weights, so a local copy under any name gets the drafter, and a
fine-tune does not. The imports are inside the functions, since `lilicorr --help` loads this module.
"""

import hashlib
from pathlib import Path

from sglang_lilicorr.errors import LiLiCorrError

DEMO_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_DRAFTER = Path(__file__).parent / "drafters" / "smollm2-135m-instruct"

_TARGET_SHAPE = {"hidden_size": 576, "num_hidden_layers": 30, "vocab_size": 49152}
_TARGET_FINGERPRINT = "fc5bac321f9a4b0e"
_EMBEDDING = "model.embed_tokens.weight"
_LM_HEAD = "lm_head.weight"


def bundled_drafter(
    target: str, revision: str | None = None, download_dir: str | None = None
) -> Path | None:
    """The folder of our drafter, if the folder or Hub model `target` has its target's weights.

    Weights are downloaded and read only for a model of the right shape.
    """
    from sglang_lilicorr.checkpoint.hub import HubModel

    folder = Path(target).expanduser()
    if folder.exists():
        if not _has_target_shape(folder / "config.json"):
            return None
    else:
        model = HubModel(target, revision)
        with model.explaining_failure():
            if not _has_target_shape(model.fetch("config.json")):
                return None
            folder = HubModel(target, revision, download_dir).fetch_weights()
    return DEMO_DRAFTER if _fingerprint(folder) == _TARGET_FINGERPRINT else None


def _has_target_shape(config_file: Path) -> bool:
    from sglang_lilicorr.checkpoint.load import read_json

    config = read_json(config_file) if config_file.is_file() else None
    return isinstance(config, dict) and _TARGET_SHAPE.items() <= config.items()


def _fingerprint(folder: Path) -> str:
    """A hash of every vector and of the middle row of every matrix, which fine-tuning changes.

    The hash is the same for any division into shards, and for a copy in float16 or float32.
    """
    from safetensors import SafetensorError, safe_open

    from sglang_lilicorr.checkpoint.lfs import refuse_pointer

    samples = {}
    for file in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(file, "pt") as stored:
                for name in stored.keys():  # noqa: SIM118  The file is not a dict.
                    # The tensor is memory-mapped, so only the sample is read from the disk.
                    tensor = stored.get_tensor(name)
                    sample = tensor[len(tensor) // 2] if tensor.ndim > 1 else tensor
                    samples[name] = sample.half().numpy().tobytes()
        except (SafetensorError, OSError) as error:
            refuse_pointer(file)
            raise LiLiCorrError(f"{file} cannot be read ({error}). Download it again.") from None
    if samples.get(_LM_HEAD) == samples.get(_EMBEDDING):
        samples.pop(_LM_HEAD, None)  # Some tools save the tied matrix twice.
    named_samples = (name.encode() + samples[name] for name in sorted(samples))
    return hashlib.sha256(b"".join(named_samples)).hexdigest()[:16]
