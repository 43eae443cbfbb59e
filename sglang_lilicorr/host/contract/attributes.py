"""The attributes that we use on SGLang's objects. Assigning a renamed one would raise nothing."""

import ast
import inspect
import pkgutil
import re
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from sglang_lilicorr import interfaces
from sglang_lilicorr.host.contract import modules

Use = tuple[type, str]
_VIEWS = {
    interfaces.Batch: "managers.schedule_batch.ScheduleBatch",
    interfaces.DraftInput: "speculative.dflash_info_v2.DFlashDraftInputV2",
    interfaces.ForwardInputs: "model_executor.forward_batch_info.ForwardBatch",
    interfaces.ForwardMode: "model_executor.forward_batch_info.ForwardMode",
    interfaces.LogitsOutput: "layers.logits_processor.LogitsProcessorOutput",
    interfaces.Request: "managers.schedule_batch.Req",
    interfaces.SamplingParams: "sampling.sampling_params.SamplingParams",
    interfaces.SamplingState: "sampling.sampling_batch_info.SamplingBatchInfo",
    interfaces.SlotTable: "mem_cache.memory_pool.ReqToTokenPool",
}
_NOT_SGLANGS = "self", "req_state", "wrapper", "torch.ops.mkldnn"


def differences() -> list[str]:
    uses = {*_of_views(), *(use for one in modules.loaded() for use in _of_module(one))}
    return [
        *(f"{name} is gone." for name in sorted(missing(uses))),
        *(f"Nothing is named {name} any more." for name in sorted(_unknown_names())),
        *(
            f"FlashInfer's prefill wrapper has no {name}."
            for one in modules.loaded()
            for name in sorted(not_on_wrapper(inspect.getsource(one)))
        ),
    ]


def missing(uses: Iterable[Use]) -> set[str]:
    lost = (f"{kind.__name__}.{name}" for kind, name in uses if not _has(kind, name))
    return {name for name in lost if ".lilicorr_" not in name}


def used_on_parameters(module: ModuleType, source: str) -> Iterator[Use]:
    """Each class of SGLang's with an attribute that is used on a parameter of that type."""
    for function in ast.walk(ast.parse(source)):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            kinds = {
                one.arg: _look_up(module, ast.unparse(one.annotation))
                for one in (*function.args.args, *function.args.kwonlyargs)
                if one.annotation
            }
            for node in ast.walk(function):
                if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                    kind = kinds.get(node.value.id)
                    if isinstance(kind, type) and kind.__module__.startswith("sglang."):
                        yield kind, node.attr


def not_on_wrapper(source: str) -> set[str]:
    """The private ones that `source` uses on FlashInfer's wrapper, and that it does not have."""
    names = {*re.findall(r"\bwrapper\.(_\w+)", source)}
    spec = find_spec("flashinfer")
    if not (names and spec and spec.origin):  # Without FlashInfer, no launch can use it.
        return set()
    theirs = Path(spec.origin).with_name("prefill.py").read_text()
    return names - _used_on_self("BatchPrefillWithPagedKVCacheWrapper", theirs)


def _used_on_self(class_name: str, source: str) -> set[str]:
    own = re.findall(rf"(?ms)^class {class_name}\b.*?(?=^class |\Z)", source)
    return {*re.findall(r"\bself\.(\w+)", "".join(own))}


def _look_up(owner: object, dotted: str) -> object:
    for part in dotted.split("."):
        owner = getattr(owner, part, None)
    return owner


def _of_module(module: ModuleType) -> Iterator[Use]:
    return used_on_parameters(module, inspect.getsource(module))


def _of_views() -> Iterator[Use]:
    from sglang_lilicorr.host.compat.installed import names

    for view, place in (
        _VIEWS | {interfaces.Images: names.IMAGES, interfaces.RequestKV: names.KV}
    ).items():
        kind, wanted = (
            pkgutil.resolve_name(f"sglang.srt.{place}"),
            (*view.__annotations__, *vars(view)),
        )
        yield from ((kind, name) for name in wanted if not name.startswith("_"))


def _has(kind: type, name: str) -> bool:
    """An adapter may have narrowed its parameter to one of SGLang's subclasses."""
    below: list[type] = type.__subclasses__(kind)
    below = [one for one in below if one.__module__.startswith("sglang.")]
    return name in _attributes_of(kind) or any(_has(one, name) for one in below)


@cache
def _attributes_of(kind: type) -> set[str]:
    """Its methods and fields, and what its methods assign to `self`."""
    names = {*dir(kind)}
    for base in kind.__mro__:
        names |= {*vars(base), *vars(base).get("__annotations__", ())}
        if base.__module__.startswith("sglang."):
            names |= _used_on_self(base.__name__, Path(inspect.getfile(base)).read_text())
    return names


def _unknown_names() -> set[str]:
    """Private or assigned ones, of objects that we reach through others, whatever their class."""
    names = {
        node.attr
        for module in modules.loaded()
        for node in ast.walk(ast.parse(inspect.getsource(module)))
        if isinstance(node, ast.Attribute)
        and (node.attr.startswith("_") or isinstance(node.ctx, ast.Store))
        and ast.unparse(node.value) not in _NOT_SGLANGS
        and not node.attr.startswith("lilicorr_")
    }
    spec = find_spec("sglang.srt")
    for folder in (spec and spec.submodule_search_locations) or ():
        for file in Path(folder).rglob("*.py"):
            if "models" not in file.parts or file.name == "dflash.py":
                names -= {*re.findall(r"\w+", file.read_text())}
    return names
