"""This check finds attributes that we use on SGLang's objects, but that SGLang no longer has.

Assigning to a renamed attribute would raise nothing. The check reads our source: where a parameter
is annotated with one of SGLang's classes, each attribute used on it must exist on that class.
"""

import ast
import inspect
import pkgutil
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from sglang_lilicorr import interfaces
from sglang_lilicorr.host.contract import modules

Use = tuple[type, str]
"""One of SGLang's classes, and the name of an attribute that we use on its objects."""

# Each protocol through which the steps see an object of SGLang's, with that object's class.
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
# In our source, these expressions never stand for an object of SGLang's. A `wrapper` is
# FlashInfer's, and `not_on_wrapper` checks it.
_NOT_SGLANGS = ("self", "wrapper", "torch.ops.mkldnn")
# The attributes that we add to SGLang's objects begin with this.
_OUR_PREFIX = "lilicorr_"


def differences() -> list[str]:
    uses = set(_uses_of_views())
    not_on_flashinfer = set()
    for module in modules.loaded():
        source = inspect.getsource(module)
        uses.update(used_on_parameters(module, source))
        not_on_flashinfer |= not_on_wrapper(source)
    return [
        *(f"{name} is gone." for name in sorted(missing(uses))),
        *(f"Nothing is named {name} any more." for name in sorted(_unknown_names())),
        *(f"FlashInfer's prefill wrapper has no {name}." for name in sorted(not_on_flashinfer)),
    ]


def missing(uses: Iterable[Use]) -> set[str]:
    """Return "Class.attribute" for each use of an attribute that the class does not have."""
    return {
        f"{owner.__name__}.{name}"
        for owner, name in uses
        if not name.startswith(_OUR_PREFIX) and not _has(owner, name)
    }


def used_on_parameters(module: ModuleType, source: str) -> Iterator[Use]:
    """Yield the attributes that `source` uses on parameters of SGLang's types.

    The names in its annotations are looked up in `module`.
    """
    for function in ast.walk(ast.parse(source)):
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        type_of = {
            parameter.arg: _look_up(module, ast.unparse(parameter.annotation))
            for parameter in (*function.args.args, *function.args.kwonlyargs)
            if parameter.annotation
        }
        for node in ast.walk(function):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                owner = type_of.get(node.value.id)
                if isinstance(owner, type) and _is_sglangs(owner):
                    yield owner, node.attr


def not_on_wrapper(source: str) -> set[str]:
    """Return the private attributes that `source` uses on FlashInfer's wrapper, and it lacks."""
    names = set(re.findall(r"\bwrapper\.(_\w+)", source))
    spec = find_spec("flashinfer")
    if not (names and spec and spec.origin):  # Without FlashInfer, no launch can use it.
        return set()
    prefill_source = Path(spec.origin).with_name("prefill.py").read_text()
    return names - _used_on_self("BatchPrefillWithPagedKVCacheWrapper", prefill_source)


def _used_on_self(class_name: str, source: str) -> set[str]:
    bodies = re.findall(rf"(?ms)^class {class_name}\b.*?(?=^class |\Z)", source)
    return set(re.findall(r"\bself\.(\w+)", "".join(bodies)))


def _look_up(owner: object, dotted: str) -> object:
    for part in dotted.split("."):
        owner = getattr(owner, part, None)
    return owner


def _is_sglangs(owner: type) -> bool:
    return owner.__module__.startswith("sglang.")


def _uses_of_views() -> Iterator[Use]:
    # Importing this can fail under an untested version, which `modules` reports first.
    from sglang_lilicorr.host.compat.installed import names

    views = _VIEWS | {interfaces.Images: names.IMAGES, interfaces.RequestKV: names.KV}
    for view, path in views.items():
        owner = pkgutil.resolve_name(f"sglang.srt.{path}")
        for name in (*view.__annotations__, *vars(view)):
            if not name.startswith("_"):
                yield owner, name


def _has(owner: type, name: str) -> bool:
    """SGLang's subclasses count too, since our code may have narrowed its parameter to one."""
    subclasses: list[type] = type.__subclasses__(owner)
    return name in _attributes_of(owner) or any(
        _has(subclass, name) for subclass in subclasses if _is_sglangs(subclass)
    )


@cache
def _attributes_of(owner: type) -> set[str]:
    """Return a class's methods and fields, and whatever its methods use on `self`."""
    names = set(dir(owner))
    for base in owner.__mro__:
        names |= {*vars(base), *vars(base).get("__annotations__", ())}
        if _is_sglangs(base):
            names |= _used_on_self(base.__name__, Path(inspect.getfile(base)).read_text())
    return names


def _unknown_names() -> set[str]:
    """Return the private or assigned attributes that we use, and that SGLang names nowhere.

    This covers the objects that we reach through others, whose class no annotation tells.
    """
    from sglang_lilicorr.host.request_state import RequestState

    names = {
        node.attr
        for node in modules.attribute_nodes()
        if (node.attr.startswith("_") or isinstance(node.ctx, ast.Store))
        and ast.unparse(node.value) not in _NOT_SGLANGS
        and not node.attr.startswith(_OUR_PREFIX)
    }
    return names - {field.name for field in fields(RequestState)} - modules.words_in_sglang()
