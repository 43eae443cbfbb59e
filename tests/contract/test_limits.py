"""An absurd launch value, or another server, is refused before the model is even looked for."""

import pytest
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from harness.servers.versions import BEFORE_1_0
from sglang_lilicorr.errors import LiLiCorrError


@pytest.mark.parametrize(
    "selected", ["--speculative-algorithm=LILICORR", "--dllm-algorithm=factor"]
)
@pytest.mark.parametrize(
    ("flag", "value", "limit"),
    [
        ("--speculative-num-draft-tokens", 100_000, "2 to 1024"),
        ("--max-running-requests", 10**9, "1 to 65536"),
        ("--cuda-graph-max-bs-decode", 10**9, "1 to 16384"),
        ("--cuda-graph-bs-decode", 0, "1 to 16384"),
        ("--context-length", 10**12, "2 to 134217728"),
        ("--max-total-tokens", -1, "1 to"),
        ("--page-size", 10**6, "1 to 16384"),
        ("--tp-size", 10**5, "1 to 1024"),
        ("--decode-log-interval", 0, "1 to"),
    ],
)
def test_refused_with_its_limit(flag, value, limit, selected, tmp_path):
    load_plugins()
    with pytest.raises(LiLiCorrError, match=f"{flag} is {value}, but it must be from {limit}"):
        prepare_server_args(
            ["--model-path", str(tmp_path), selected, flag, str(value)]
        ).resolve_once()


@pytest.mark.parametrize(
    "selected", ["--speculative-algorithm=LILICORR", "--dllm-algorithm=factor"]
)
@pytest.mark.parametrize(
    "way", ["SGLANG_RUST_SERVER", *(["--grpc-mode", "--smg-grpc-mode"] if BEFORE_1_0 else [])]
)
def test_a_server_that_bypasses_our_checks_is_refused(way, selected, tmp_path, monkeypatch):
    load_plugins()
    args = ["--model-path", str(tmp_path), selected]
    if way.startswith("--"):
        args.append(way)
    else:
        monkeypatch.setenv(way, "1")
    with pytest.raises(LiLiCorrError, match=f"does not support {way} .*bypass our request checks"):
        prepare_server_args(args).resolve_once()
