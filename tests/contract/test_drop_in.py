"""Whatever launch line an H100 accepts with DFLASH, it accepts with LILICORR, or says why not."""

import pytest

from harness.models import families, tiny
from harness.servers import as_gpu
from harness.servers.versions import BEFORE_1_0

pytestmark = pytest.mark.slow

GROUPS = "--tp-size 2 --attn-dp-size 2 --enable-dp-lm-head"
LORA = "--enable-lora --max-lora-rank 16 --lora-target-modules all"
HICACHE = "--enable-hierarchical-cache"
PUBLISHED = [  # Without their model paths.
    # z-lab's DFlash models, on Hopper's backends
    "--speculative-num-draft-tokens 16 --tp-size 1 --attention-backend fa3 "
    "--speculative-draft-attention-backend fa4 --mem-fraction-static 0.75 "
    "--mamba-radix-cache-strategy extra_buffer --trust-remote-code",
    # SGLang's cookbook: Laguna XS 2.1, Muse Glimmer, Qwen3.8 and MiniMax M3.1
    "--trust-remote-code --reasoning-parser poolside_v1 --tool-call-parser poolside_v1 --tp 8 "
    "--attention-backend fa3 --page-size 1 --mem-fraction-static 0.7",
    "--reasoning-parser muse --tool-call-parser muse --mem-fraction-static 0.85",
    "--speculative-num-draft-tokens 8 --kv-cache-dtype fp8_e4m3 --chunked-prefill-size 8192 "
    "--disable-prefill-cuda-graph --reasoning-parser qwen3 --tool-call-parser qwen3_coder",
    "--speculative-use-block-verification",
]
FEATURES = [
    LORA,
    f"{LORA} --lora-backend triton --enable-mixed-chunk {HICACHE}",
    f"{HICACHE} --hicache-storage-backend file --page-size 64",
    "--enable-flexkv",
    "--disaggregation-mode prefill",
    "--disaggregation-mode decode",
    f"--disaggregation-mode decode {GROUPS}",
    GROUPS,
    "--tp-size 4 --dp-size 2 --enable-dp-attention --enable-dp-lm-head",
    f"{GROUPS} --moe-a2a-backend deepep --moe-dense-tp-size 1",
    "--tp-size 8 --moe-a2a-backend deepep",
    "--tp-size 8 --moe-a2a-backend deepep --speculative-num-draft-tokens 6",
    "--tp-size 2 --ep-size 2 --dp-size 2",
    "--enable-return-hidden-states --enable-return-routed-experts --enable-memory-saver",
    "--enable-return-indexer-topk",
    "--enable-deterministic-inference",
    "--enable-torch-compile",
    "--speculative-draft-window-size 2048",
    "--speculative-draft-window-size 2048 --speculative-draft-sink-size 4",
    "--speculative-dflash-block-size 4",
    "--speculative-dflash-block-size 16 --speculative-num-draft-tokens 16",
    "--speculative-num-steps 1 --speculative-eagle-topk 1 --speculative-num-draft-tokens 8",
    "--speculative-adaptive",
    "--speculative-use-rejection-sampling",
    "--speculative-draft-model-quantization fp8",
    "--speculative-draft-model-quantization unquant --quantization fp8",
    "--speculative-draft-kv-cache-dtype fp8_e4m3",
    "--speculative-draft-load-format fastsafetensors",
    "--enable-linear-replayssm-spec",
    "--enable-lmcache",
    "--kv-cache-dtype fp4_mx_block16",
    "--kv-cache-dtype nvfp4",
    "--enable-kv-cache-sharding",
    "--enable-watermark",
    "--enable-hisparse",
    "--enable-pdmux",
    "--pp-size 2",
    "--tp-size 2 --attn-dp-size 2",
    "--tp-size 2 --enable-layernorm-sp",
]
ONLY_STOCK = {
    "--speculative-accept-threshold-acc 0.5": "accept tokens that the target did not draw",
    "--grammar-backend outlines": "cannot roll a draft back",
    "--rl-on-policy-target fsdp": "not the trainer's bit for bit",
    "--use-ray": "load no plugin",
    f"{GROUPS} --moe-a2a-backend deepep --enable-two-batch-overlap": "not its tree mask",
    "--enable-unified-memory": "its slots are virtual",
    "--tp-size 4 --dcp-size 2": "between ranks",
    "--tp-size 2 --attn-cp-size 2": "checked under context parallelism",
}
if not BEFORE_1_0:
    FEATURES += [
        "--enable-prefill-weight-versions --max-running-requests-cap 8",
        "--disaggregation-mode decode --disaggregation-decode-enable-radix-cache",
        "--speculative-domino-candidate-pool-size 512",
        "--disable-mamba-decode-tracking",
        "--tp-size 2 --lm-head-vp-size 2",
    ]
    ONLY_STOCK |= {
        "--enable-watermark": "each node of a tree has its own",
        "--pp-size 2 --disaggregation-mode prefill": "only its own layers'",
    }
"""Each with the reason that our message gives."""


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    """By target and flags: stock's result and ours."""
    folder = tmp_path_factory.mktemp("models")
    tiny.save_target("llama", folder / "llama")
    families.save("qwen3_next", families.untrained("qwen3_next"), folder / "qwen3_next")
    for name, vocab in (("llama", tiny.VOCAB), ("qwen3_next", 32)):
        config = tiny.drafter_config(vocab_size=vocab, num_attention_heads=8, head=None)
        tiny.save_drafter(folder / f"{name}-drafter", config)
    keys = [(n, x) for n in ("llama", "qwen3_next") for x in (*PUBLISHED, *FEATURES, *ONLY_STOCK)]
    line = "--model-path {0} --speculative-draft-model-path {0}-drafter {1}"
    line += " --speculative-algorithm {2}"
    lines = [
        (90, line.format(folder / n, x, one), True)
        for n, x in keys
        for one in ("DFLASH", "LILICORR")
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_CACHE_DIR", str(folder / "cache"))
        results = as_gpu.resolve(lines)
    return dict(zip(keys, zip(results[::2], results[1::2], strict=True), strict=True))


def test_only_stock_accepts_the_short_list_and_nothing_else(resolved):
    refused = {
        flags: ours["error"]
        for (_, flags), (stock, ours) in resolved.items()
        if "error" in ours and "error" not in stock
    }
    assert {flags: error for flags, error in refused.items() if flags not in ONLY_STOCK} == {}
    assert [flags for flags, why in ONLY_STOCK.items() if why not in refused.get(flags, "")] == []


def test_the_published_lines_and_most_others_launch_with_a_tree(resolved):
    trees = {
        flags
        for (_, flags), (_, ours) in resolved.items()
        if ours.get("speculative_eagle_topk", 0) > 1
    }
    removed = set() if BEFORE_1_0 else {one for one in FEATURES if "--enable-dp-attention" in one}
    assert {*PUBLISHED, *FEATURES[:21]} - trees == removed


@pytest.mark.parametrize(
    ("flags", "width", "depth"),
    [
        ("--speculative-dflash-block-size 4", 12, 3),
        ("--speculative-dflash-block-size 16 --speculative-num-draft-tokens 16", 16, 5),
        (
            "--speculative-num-steps 1 --speculative-eagle-topk 1 --speculative-num-draft-tokens 8",
            6,
            5,
        ),
        (f"{GROUPS} --moe-a2a-backend deepep --moe-dense-tp-size 1", 6, 5),
        ("--tp-size 8 --moe-a2a-backend deepep", 4, 3),
    ],
)
def test_the_shape_that_a_line_gets(flags, width, depth, resolved):
    _, ours = resolved["qwen3_next", flags]
    assert (ours["speculative_num_draft_tokens"], ours["speculative_num_steps"]) == (width, depth)
