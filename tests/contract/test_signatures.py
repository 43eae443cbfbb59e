"""What we import or patch of SGLang, and the methods listed here, keep their parameters.

After checking our code against a changed one, run this file as a module to write the list again.
"""

import ast
import inspect
import pkgutil
from enum import EnumType
from pathlib import Path

from harness import host

PINNED = Path(__file__).with_name("signatures.txt")
# Methods that we call on SGLang's objects, and functions that we reach through their module.
CALLED = {
    "constrained.base_grammar_backend.GrammarMask": "apply",
    "distributed.parallel_state.GroupCoordinator": "broadcast",
    "layers.attention.hybrid_attn_backend.HybridAttnBackend": "_select_backend",
    "layers.attention.triton_backend.TritonAttnBackend": "init_cuda_graph_state",
    "layers.attention.flashattention_backend": "flash_attn_with_kvcache paged_view",
    "mem_cache.memory_pool.HybridReqToTokenPool": "get_mamba_indices mamba2_layer_index",
    "mem_cache.memory_pool.MLATokenToKVPool": "set_mla_kv_buffer",
    "mem_cache.swa_memory_pool.SWAKVPool": "translate_loc_from_full_to_swa",
    "layers.attention.flashattention_backend.FlashAttentionBackend": (
        "__init__ forward_extend get_paged_mha_kv_cache prepare_paged_mha_query"
    ),
    "layers.attention.flashinfer_backend.FlashInferAttnBackend": "__init__ forward_extend",
    "lora.lora_manager.LoRAManager": "prepare_lora_batch",
    "layers.sampler": "sampling_from_probs_torch",
    "mem_cache.kv_index_translator.KVIndexTranslator": "pack_read_stream plan",
    "layers.sampler.Sampler": (
        "forward _preprocess_logits _sample_from_probs _build_sampling_mask_output"
    ),
    "managers.scheduler_components.output_streamer.SchedulerOutputStreamer": "stream_output",
    "managers.scheduler.Scheduler": "send_abort_output",
    "managers.tp_worker.TpModelWorker": "alloc_memory_pool init_cuda_graphs",
    "mem_cache.memory_pool.MHATokenToKVPool": "get_kv_buffer set_kv_buffer",
    "model_executor.model_runner.ModelRunner": "forward",
    "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner": "can_run_graph capture",
    "models.dflash.DFlashAttention": "apply_k_norm apply_k_rope kv_proj_only",
    "models.dflash.DFlashDraftModel": "forward load_weights project_target_hidden set_block_size",
    "plugins.hook_registry.HookRegistry": "_apply_target",
    "sampling.sampling_batch_info.SamplingBatchInfo": "apply_logits_bias",
    "speculative.dflash_info.DFlashVerifyInput": "prepare_for_verify",
    "speculative.spec_utils.GrammarTree": "from_device",
}


def touched():
    for owner, names in CALLED.items():
        yield from (f"sglang.srt.{owner}.{name}" for name in names.split())
    yield from (target for one in host.patches() for target in one.targets)
    for module in host.modules():
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sglang."):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def signatures():
    for name in sorted({name for name in touched() if name.startswith("sglang.")}):
        target = pkgutil.resolve_name(name)
        if inspect.isroutine(target) or (inspect.isclass(target) and type(target) is not EnumType):
            signature = inspect.signature(target)
            bare = [
                one.replace(
                    annotation=one.empty, default=one.empty if one.default is one.empty else 0
                )
                for one in signature.parameters.values()
            ]
            yield name + str(inspect.Signature(bare)).replace("=0", "=")


def test_no_signature_has_changed():
    assert list(signatures()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(line + "\n" for line in signatures()))
