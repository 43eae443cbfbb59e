"""The attributes that we read and write on SGLang's objects exist on their classes."""

import inspect

from harness.servers import host_modules
from sglang_lilicorr.host.contract import attributes


def test_host_uses_only_attributes_that_exist():
    uses = {
        use
        for module in host_modules.modules()
        for use in attributes.used_on_parameters(module, inspect.getsource(module))
    }
    assert len(uses) > 200
    assert attributes.differences() == []


def test_that_check_finds_a_write_to_a_renamed_field():
    (module,) = (each for each in host_modules.modules() if each.__name__.endswith("output.runs"))
    source = "def finish(req: Req):\n    req.finished_len = req.finished_length = 0"
    uses = attributes.used_on_parameters(module, source)
    assert attributes.missing(uses) == {"Req.finished_length"}


def test_that_check_finds_a_write_that_flashinfer_would_not_read():
    source = "wrapper._int_workspace_buffer = wrapper._pinned_workspace = None"
    assert attributes.not_on_wrapper(source) == {"_pinned_workspace"}
