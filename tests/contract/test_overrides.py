"""The contract check notices when SGLang renames a method that one of our subclasses defines."""

import re

import pytest
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker

from harness.servers import host_modules
from sglang_lilicorr.host.contract import modules, overrides, signatures


@pytest.fixture(autouse=True)
def loaded():
    host_modules.modules()


def test_some_tested_version_calls_each_member_that_we_define_for_sglang():
    """Otherwise, writing the lists again after a rename would drop the member unnoticed."""
    lists = signatures.PINNED.parents[1].glob("*/signatures.txt")
    marked = r"(?m)(\w+)(?:\(.*\))? (?:overridden|called by name)$"
    pinned = {name for file in lists for name in re.findall(marked, file.read_text())}
    assert len(pinned) > 40
    # `attention.mask` reads this one itself, through `getattr`.
    assert overrides.undeclared() - pinned == {"tree_mask_spans_prefix"}


def test_a_renamed_method_of_a_base_class_is_found(monkeypatch):
    method = BaseSpecWorker.prewarm_sampling
    monkeypatch.delattr(BaseSpecWorker, "prewarm_sampling")
    monkeypatch.setattr(BaseSpecWorker, "warm_up_sampling", method, raising=False)
    assert list(signatures.differences()) == [
        "sglang.srt.speculative.base_spec_worker.BaseSpecWorker.prewarm_sampling is gone."
    ]


def test_a_renamed_method_that_no_base_class_declares_is_found(monkeypatch):
    words = modules.words_in_sglang() - {"dump_info_records"}
    monkeypatch.setattr(modules, "words_in_sglang", lambda: words)
    assert list(signatures.differences()) == [
        "SGLang no longer calls dump_info_records, which one of our classes defines."
    ]
