"""Launch arguments through SGLang's own resolution."""

from dataclasses import replace
from pathlib import Path

import pytest
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from harness.models import tiny
from harness.servers.versions import BEFORE_1_0, FROM_1_0
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.cpu_platform import activation, defaults
from sglang_lilicorr.host.launch.config import config_of


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    tiny.save_target("llama", folder)
    return folder


@pytest.fixture
def resolve(target, tmp_path, monkeypatch):
    load_plugins()
    monkeypatch.setenv("SGLANG_CACHE_DIR", str(tmp_path / "cache"))

    def run(flags="", drafter=tiny.drafter_config(), tensors=None, algorithm="LILICORR"):  # noqa: B008
        args = ["--model-path", str(target), *flags.split()]
        if algorithm:
            args += ["--speculative-algorithm", algorithm]
        if algorithm and drafter:
            folder = tiny.save_drafter(tmp_path / "drafter", drafter, tensors)
            args += ["--speculative-draft-model-path", str(folder)]
        server_args = run.given = prepare_server_args(args)
        server_args.resolve_once()
        return resolving_view(server_args)

    return run


def shape(args):
    return (
        args.speculative_num_draft_tokens,
        args.speculative_num_steps,
        args.speculative_eagle_topk,
    )


@pytest.mark.parametrize("algorithm", ["LILICORR", "lilicorr"])
def test_the_tree_is_the_default(algorithm, resolve):
    assert shape(resolve(algorithm=algorithm)) == (12, 5, 4)


@pytest.mark.parametrize("backend", ["triton", "flashinfer", "fa3"])
def test_backends_with_masks_keep_the_tree(backend, resolve):
    assert shape(resolve(f"--attention-backend {backend}")) == (12, 5, 4)


def test_a_backend_without_masks_gets_the_chain_and_one_log_line(resolve, capfd, caplog):
    assert shape(resolve("--attention-backend torch_native --speculative-num-draft-tokens 16")) == (
        6,
        5,
        1,
    )
    log = caplog.text or capfd.readouterr().err
    assert log.count("not a tree, because the torch_native attention backend") == 1


@pytest.mark.parametrize(
    "flag",
    [
        "--pp-size 2",
        "--enable-lmcache",
        "--enable-watermark",
        "--grammar-backend outlines",
        "--speculative-accept-threshold-acc 0.5",
        "--speculative-dflash-block-size 1",
        "--speculative-draft-window-size 0",
        "--kv-cache-dtype nvfp4",
        pytest.param("--cuda-graph-persistence save", marks=FROM_1_0),
        pytest.param('--training-free-loop {"start":1,"end":2}', marks=FROM_1_0),
    ],
)
def test_refused_by_name(flag, resolve):
    with pytest.raises(LiLiCorrError, match=flag.split()[0]):
        resolve(flag)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 32}, "`hidden_size` is 32"),
        ({"vocab_size": 300}, "`vocab_size` is 300"),
        ({"num_target_layers": 9}, "`num_target_layers` is 9"),
        ({"target_layer_ids": (0, 4)}, "names layer 4"),
    ],
)
def test_a_drafter_that_does_not_fit(change, message, resolve):
    with pytest.raises(LiLiCorrError, match=message):
        resolve(drafter=replace(tiny.drafter_config(), **change))


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 1), (6, 3)])
def test_heads_that_tensor_parallelism_cannot_split(heads, kv_heads, resolve):
    drafter = replace(
        tiny.drafter_config(), num_attention_heads=heads, num_key_value_heads=kv_heads
    )
    with pytest.raises(LiLiCorrError, match=f"--tp-size 2 cannot split the drafter's {heads}"):
        resolve("--tp-size 2", drafter=drafter)


def test_deterministic_inference_fixes_the_width(resolve):
    for flags, widths in (("", (1, 2, 4, 8, 12)), ("--enable-deterministic-inference", (12,))):
        resolve(flags)
        assert config_of(resolve.given).widths == widths


@pytest.mark.parametrize(
    ("flags", "widths"),
    [
        ("--speculative-num-draft-tokens 8", (8,)),
        ("--speculative-num-draft-tokens 8 --speculative-adaptive", (1, 2, 4, 8)),
        ("--speculative-dflash-block-size 4", (1, 2, 4, 8, 12)),
    ],
)
def test_stocks_flags_and_the_widths(flags, widths, resolve):
    resolve(flags)
    assert config_of(resolve.given).widths == widths


def test_the_drafter_outlives_a_memory_release(resolve):
    assert resolve("--enable-memory-saver").enable_draft_weights_cpu_backup
    assert not resolve().enable_draft_weights_cpu_backup


@pytest.mark.parametrize(
    "name", ["SGLANG_SIMULATE_ACC_LEN", "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING"]
)
def test_variables_refused_by_name(name, resolve, monkeypatch):
    monkeypatch.setenv(name, "1")
    with pytest.raises(LiLiCorrError, match=name):
        resolve()


def test_a_missing_tensor_stops_the_launch(resolve):
    tensors = tiny.random_tensors(tiny.drafter_config())
    del tensors["fc.weight"]
    with pytest.raises(LiLiCorrError, match=r"fc\.weight is missing"):
        resolve(tensors=tensors)


def test_no_drafter_for_this_target(resolve):
    with pytest.raises(LiLiCorrError, match="--speculative-draft-model-path"):
        resolve(drafter=None)


def test_staging_is_reused_and_leaves_the_drafter_alone(resolve, tmp_path):
    first, second = (Path(resolve().speculative_draft_model_path) for _ in range(2))
    assert list((tmp_path / "cache" / "lilicorr").iterdir()) == [first] == [second]
    assert sum(file.stat().st_size for file in first.iterdir()) < 4096
    assert len(list((tmp_path / "drafter").iterdir())) == 2


@pytest.mark.skipif(not activation.is_needed(), reason="needs the CPU platform")
class TestCpuPlatform:
    @pytest.mark.parametrize("algorithm", [None, "DFLASH", "LILICORR"])
    def test_baselines_get_our_settings(self, algorithm, resolve, monkeypatch):
        monkeypatch.setattr(defaults, "has_fast_bfloat16", lambda: False)
        args = resolve(algorithm=algorithm)
        assert (args.device, args.dtype, args.attention_backend) == ("cpu", "float32", "portable")
        assert args.cuda_graph_config.decode.bs == [*range(1, 9), *range(12, 49, 4)]
        assert not args.disable_overlap_schedule

    def test_fast_bfloat16_keeps_the_models_dtype(self, resolve, monkeypatch):
        monkeypatch.setattr(defaults, "has_fast_bfloat16", lambda: True)
        assert resolve(algorithm=None).dtype == "auto"

    @pytest.mark.parametrize(
        "flags", ["--enable-lora", "--enable-hierarchical-cache", "--tp-size 2 --attn-dp-size 2"]
    )
    def test_features_whose_kernels_need_a_gpu(self, flags, resolve):
        with pytest.raises(LiLiCorrError, match="only on a GPU"):
            resolve(flags)

    @pytest.mark.parametrize(
        "flag", ["--device cuda", "--enable-torch-compile", "--speculative-algorithm NGRAM"]
    )
    def test_refused_by_name(self, flag, resolve):
        with pytest.raises(LiLiCorrError, match=flag):
            resolve(flag, algorithm=None)


def test_a_variable_that_cannot_be_honoured(resolve, monkeypatch):
    monkeypatch.setenv("SGLANG_LILICORR_LOOKUP", "off")
    with pytest.raises(LiLiCorrError, match=r"LOOKUP is 'off'\. Set it to 0 or 1"):
        resolve("")


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_each_kind_of_drafter_gets_its_own_shape(kind, resolve):
    config = tiny.KINDS[kind]
    if config.latent and BEFORE_1_0:
        with pytest.raises(LiLiCorrError, match=r"latent attention .* needs SGLang 1\.0"):
            resolve(drafter=config)
        return
    assert shape(resolve(drafter=config)) == (
        2 * config.num_slots + 2,
        config.num_slots,
        config.topk,
    )


@pytest.mark.skipif(not BEFORE_1_0, reason="SGLang 1.0 serves gRPC only from its Rust server")
def test_a_server_that_records_refuses_grpc(resolve, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_LILICORR_RECORD", str(tmp_path / "recording"))
    with pytest.raises(LiLiCorrError, match="drops a request's opt-out"):
        resolve("--grpc-port 50051")
