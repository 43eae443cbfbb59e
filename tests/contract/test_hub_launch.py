"""SGLang's resolution of a launch by Hub id, on a mirror that does not list files."""

from pathlib import Path

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from sglang_lilicorr.bundled import DEMO_DRAFTER
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.host.launch.config import config_of


def test_the_server_loads_a_folder_keeps_the_name_and_finds_the_bundled_drafter(
    hub, smollm, tmp_path, monkeypatch
):
    load_plugins()
    monkeypatch.setenv("SGLANG_CACHE_DIR", str(tmp_path))
    hub.models["some/copy"] = smollm
    flags = "--model-path some/copy --tokenizer-path some/copy --speculative-algorithm LILICORR"
    server_args = prepare_server_args(flags.split())
    server_args.resolve_once()
    args = resolving_view(server_args)
    assert args.served_model_name == "some/copy"
    assert Path(args.model_path, "model.safetensors").is_file()
    assert Path(args.tokenizer_path, "tokenizer.json").is_file()
    assert config_of(server_args).drafter == load_drafter(DEMO_DRAFTER)[0]
