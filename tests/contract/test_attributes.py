"""The attributes that we read and write on SGLang's objects exist on their classes."""

import ast
import inspect
import pkgutil
import re
from functools import cache
from pathlib import Path

import pytest
import sglang.srt

from harness import host
from sglang_lilicorr.host import api

VIEWS = {
    api.Batch: "managers.schedule_batch.ScheduleBatch",
    api.DraftInput: "speculative.dflash_info_v2.DFlashDraftInputV2",
    api.ForwardInputs: "model_executor.forward_batch_info.ForwardBatch",
    api.ForwardMode: "model_executor.forward_batch_info.ForwardMode",
    api.Images: "managers.schedule_batch.MultimodalInputs",
    api.LogitsOutput: "layers.logits_processor.LogitsProcessorOutput",
    api.Request: "managers.schedule_batch.Req",
    api.RequestKV: "managers.schedule_batch.ReqKvInfo",
    api.SamplingParams: "sampling.sampling_params.SamplingParams",
    api.SamplingState: "sampling.sampling_batch_info.SamplingBatchInfo",
    api.SlotTable: "mem_cache.memory_pool.ReqToTokenPool",
}
NOT_SGLANGS = "self", "notes", "torch.ops.mkldnn"


@cache
def attributes_of(kind):
    """Its methods and fields, and what its methods assign to `self`."""
    names = {*dir(kind)}
    for base in kind.__mro__:
        names |= {*vars(base), *vars(base).get("__annotations__", ())}
        if base.__module__.startswith("sglang."):
            source = Path(inspect.getfile(base)).read_text()
            own = re.findall(rf"(?ms)^class {base.__name__}\b.*?(?=^class |\Z)", source)
            names |= {*re.findall(r"\bself\.(\w+)", "".join(own))}
    return names


@pytest.mark.parametrize("view", VIEWS, ids=lambda view: view.__name__)
def test_sglangs_class_has_all_of_our_view(view):
    host.modules()
    wanted = {*view.__annotations__, *(name for name in vars(view) if not name.startswith("_"))}
    assert wanted - attributes_of(pkgutil.resolve_name(f"sglang.srt.{VIEWS[view]}")) == set()


def used_on_parameters(module, source):
    """Each class of SGLang's with an attribute that is used on a parameter of that type."""
    for function in ast.walk(ast.parse(source)):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            kinds = {
                one.arg: vars(module).get(ast.unparse(one.annotation))
                for one in (*function.args.args, *function.args.kwonlyargs)
                if one.annotation
            }
            for node in ast.walk(function):
                if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                    kind = kinds.get(node.value.id)
                    if isinstance(kind, type) and kind.__module__.startswith("sglang."):
                        yield kind, node.attr


def has(kind, name):
    """An adapter may have narrowed its parameter to one of SGLang's subclasses."""
    below = (one for one in kind.__subclasses__() if one.__module__.startswith("sglang."))
    return name in attributes_of(kind) or any(has(one, name) for one in below)


def missing(uses):
    lost = (f"{kind.__name__}.{name}" for kind, name in uses if not has(kind, name))
    return {name for name in lost if ".lilicorr_" not in name}


def test_the_adapters_use_only_attributes_that_exist():
    uses = {
        use for one in host.modules() for use in used_on_parameters(one, inspect.getsource(one))
    }
    assert len(uses) > 200
    assert missing(uses) == set()


def test_that_check_finds_a_write_to_a_renamed_field():
    (module,) = (one for one in host.modules() if one.__name__.endswith("output.runs"))
    source = "def finish(req: Req):\n    req.finished_len = req.finished_length = 0"
    assert missing(used_on_parameters(module, source)) == {"Req.finished_length"}


def test_each_private_name_and_each_field_that_we_assign_is_in_sglangs_source():
    """This covers the objects that we reach through others, whose class no annotation gives."""
    sources = [inspect.getsource(module) for module in host.modules()]
    names = {
        node.attr
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and (node.attr.startswith("_") or isinstance(node.ctx, ast.Store))
        and ast.unparse(node.value) not in NOT_SGLANGS
        and not node.attr.startswith("lilicorr_")
    }
    for file in Path(sglang.srt.__path__[0]).rglob("*.py"):
        if "models" not in file.parts or file.name == "dflash.py":
            names -= {*re.findall(r"\w+", file.read_text())}
    assert names == set()
