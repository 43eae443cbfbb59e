"""These patches check a weight update before it reaches the target, on each of SGLang's routes.

SGLang loads any tensor whose name matches, so a drafter or another model would corrupt the target.
"""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from weakref import WeakKeyDictionary

from huggingface_hub import try_to_load_from_cache
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.managers.io_struct import UpdateWeightsFromIPCReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor.model_runner_components.weight_updater import (
    LocalSerializedTensor,
    WeightUpdater,
)
from sglang.srt.model_loader.loader import DefaultModelLoader, get_model_loader
from sglang.srt.runtime_context import get_model, get_parallel
from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorMetadata
from torch import Tensor, nn

from sglang_lilicorr.checkpoint.inventory import check_shards, read_shapes, weight_files
from sglang_lilicorr.checkpoint.target_tensors import TargetTensors
from sglang_lilicorr.checkpoint.tensors import Shapes
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.scheduler.ranks import Ranks

logger = logging.getLogger(__name__)

NamedTensors = list[tuple[str, Tensor | LocalSerializedTensor]]
Outcome = tuple[bool, str]

_UPDATER = "model_executor.model_runner_components.weight_updater.WeightUpdater"
_REMOVE_WHEN = "SGLang checks an update's tensors before it loads them."
_TARGETS: WeakKeyDictionary[nn.Module, TargetTensors] = WeakKeyDictionary()
"""For each served target, the names and shapes against which an update is checked."""


@patch("managers.scheduler.Scheduler.init_weight_updater", remove_when=_REMOVE_WHEN)
def _remember_the_targets_tensors(original: Original, scheduler: Scheduler) -> None:
    """Updates are checked against the target's checkpoint, which is read now because a trainer may
    overwrite or delete it once the server has started.
    """
    original(scheduler)
    model = scheduler.tp_worker.model_runner.model
    config = scheduler.model_config
    parameters = _shapes_of(model.named_parameters(remove_duplicate=False))
    is_tied = any(
        getattr(hf_config, "tie_word_embeddings", False)
        for hf_config in (config.hf_config, config.hf_text_config)
    )
    stored = _stored_shapes(config.model_path, config.revision)
    dense_ranks = 0 if config.quantization else get_parallel().tp_size
    _TARGETS[model] = TargetTensors(stored, parameters, is_tied, dense_ranks)


@patch(f"{_UPDATER}.update_weights_from_disk", remove_when=_REMOVE_WHEN)
def _check_files(
    original: Original, updater: WeightUpdater, model_path: str, load_format: str, **options: object
) -> Outcome:
    """SGLang loads whatever matches a name of the target's, and cannot undo that."""
    if options.get("weight_name_filter"):  # SGLang reloads some experts, on only some ranks.
        return original(updater, model_path, load_format, **options)
    problem = None
    try:
        files = _files_to_load(updater, model_path, load_format)
        check_shards(files)
        _TARGETS[updater.get_model()].check_whole(read_shapes(files))
    except Exception as error:  # No bad path or file may crash the server.
        problem = str(error) or repr(error)
    # Ranks on different machines may see different files. All load them or none does.
    if problem := next(filter(None, Ranks().gather(problem)), None):
        return _refusal(f"{model_path}: {problem}")
    return original(updater, model_path, load_format, **options)


@patch(f"{_UPDATER}.update_weights_from_tensor", remove_when=_REMOVE_WHEN)
def _check_sent_tensors(
    original: Original,
    updater: WeightUpdater,
    named_tensors: NamedTensors | Mapping[str, list[FlattenedTensorMetadata]],
    load_format: str | None = None,
) -> Outcome:
    """SGLang loads whatever matches a name of the target's, and a wrong shape crashes it."""
    target = _TARGETS[updater.get_model()]
    try:
        if isinstance(named_tensors, Mapping):  # This is the load format "flattened_bucket".
            target.check({entry.name: tuple(entry.shape) for entry in named_tensors["metadata"]})
        elif load_format in updater.custom_weight_loaders:
            target.check_for_a_drafter(name for name, _ in named_tensors)
        else:
            named_tensors = [(name, _opened(tensor)) for name, tensor in named_tensors]
            check = target.check_parameters if load_format == "direct" else target.check
            check(_shapes_of(named_tensors))
    except LiLiCorrError as error:
        return _refusal(str(error))
    return original(updater, named_tensors, load_format)


@patch(f"{_UPDATER}.load_weights_from_distributed", remove_when=_REMOVE_WHEN)
def _check_received_tensors(
    original: Original, updater: WeightUpdater, named_tensors: list[tuple[str, Tensor]]
) -> Outcome:
    """SGLang also loads unchecked what arrives by broadcast, or by a platform's own transport."""
    try:
        _TARGETS[updater.get_model()].check(_shapes_of(named_tensors))
    except LiLiCorrError as error:
        return _refusal(str(error))
    return original(updater, named_tensors)


@patch(f"{_UPDATER}.update_weights_from_ipc", remove_when=_REMOVE_WHEN)
def _check_each_bucket(
    original: Original, updater: WeightUpdater, update: UpdateWeightsFromIPCReqInput
) -> Outcome:
    """checkpoint-engine hands its buckets straight to the model, and only its peer sees errors."""
    model = updater.get_model()
    load = model.load_weights
    problems: list[str] = []

    def load_checked(weights: Iterable[tuple[str, Tensor]]) -> object:
        bucket = list(weights)
        try:
            _TARGETS[model].check(_shapes_of(bucket))
        except LiLiCorrError as error:
            problems.append(str(error))
        if problems:  # The buckets after a refused one come from the same wrong model.
            raise LiLiCorrError(problems[0])
        return load(bucket)

    model.load_weights = load_checked
    try:
        outcome: Outcome = original(updater, update)
    finally:
        model.load_weights = load
    if problems:
        return False, f"Nothing was loaded from this bucket on. {problems[0]}"
    return outcome


def _refusal(problem: str) -> Outcome:
    return False, f"Nothing was changed. {problem}"


def _shapes_of(named_tensors: Iterable[tuple[str, Tensor]]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in named_tensors}


def _opened(tensor: Tensor | LocalSerializedTensor) -> Tensor:
    """Open a tensor's IPC handle, which SGLang 0.5.23 leaves to the updater.

    A handle can be opened only once, so the caller must pass on the opened tensor.
    """
    if isinstance(tensor, LocalSerializedTensor):
        return tensor.get(get_parallel().tp_rank)
    return tensor


def _files_to_load(updater: WeightUpdater, model_path: str, load_format: str) -> list[Path]:
    """List the very files that SGLang's loader will read. A Hub id is downloaded first."""
    config = updater.model_config
    loader = get_model_loader(LoadConfig(load_format=load_format), config)
    if not isinstance(loader, DefaultModelLoader):
        raise LiLiCorrError(
            f"SGLang cannot update weights in the load format {load_format!r}. "
            'Send "load_format": "auto", with safetensors or .bin files.'
        )
    source = DefaultModelLoader.Source.init_new(config, updater.get_model())
    _, files, _ = loader._prepare_weights(
        model_path, source.revision, source.fall_back_to_pt, source.allow_patterns_overrides
    )
    return [Path(file) for file in files]


def _stored_shapes(model_path: str, revision: str | None) -> Shapes:
    """Read the shapes in the target's checkpoint, if this machine has it. Nothing is downloaded."""
    folder = Path(model_path).expanduser()
    try:
        if not folder.exists():
            cache = get_model().download_dir
            config = try_to_load_from_cache(model_path, "config.json", cache, revision)
            if not isinstance(config, str):
                return {}
            folder = Path(config).parent
        return read_shapes(weight_files(folder)) if folder.is_dir() else {}
    except (LiLiCorrError, ValueError) as error:
        logger.info("Weight updates are checked against the target's parameters alone: %s", error)
        return {}
