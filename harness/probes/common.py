"""Observers and faults for a real server. The zygote installs them by name before it launches."""

import itertools
import json
import os
import zlib
from pathlib import Path

import torch

from harness.probes.seams import around, note, skip
from harness.probes.steps import Step, Transfers
from harness.servers.device import ON_GPU
from sglang_lilicorr.diffusion.denoiser import Denoiser
from sglang_lilicorr.kernels.launch import kernel
from sglang_lilicorr.speculative import window_choice
from sglang_lilicorr.speculative.drafter import Drafter
from sglang_lilicorr.speculative.sampling.sampler import TreeSampler
from sglang_lilicorr.speculative.window_choice import WindowChoice
from sglang_lilicorr.tree.accept import accept
from sglang_lilicorr.width import profile
from sglang_lilicorr.width.candidates import candidate_widths
from sglang_lilicorr.width.policy import WidthPolicy
from sglang_lilicorr.width.reasons import Reason


def steps(folder):
    """Each request's tree and accepted path."""

    def hook(original, tree, target_tokens, *args):
        path = original(tree, target_tokens, *args)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for row, length in enumerate(path.lengths.tolist()):
                nodes = path.nodes[row, :length].tolist()
                tokens, parents = (
                    part[row, : target_tokens.shape[1]].tolist() for part in tree[:2]
                )
                note(folder, "steps", {"tokens": tokens, "parents": parents, "path": nodes})
        return path

    around(accept, hook)


def lattices(folder):
    """The first request's lattice. Only for a server without graphs."""
    from sglang_lilicorr.host.speculative.draft_model import LiLiCorrTreeDraftModel

    def hook(original, *args):
        proposal = original(*args)
        note(folder, "lattices", [part[0].tolist() for part in proposal.lattice])
        return proposal

    around(LiLiCorrTreeDraftModel.propose, hook)


def marginals(folder):
    """Each request's length, and its draft's candidates and marginals. It works with graphs too."""

    def hook(original, drafter, batch, width):
        draft = original(drafter, batch, width)
        if draft.edges is not None:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                parts = batch.seq_lens, draft.edges.tokens, draft.edges.marginals
                for req, *row in zip(batch.reqs, *(part.tolist() for part in parts), strict=True):
                    note(folder, "marginals", [list(req.origin_input_ids), *row])
        return draft

    around(Drafter.propose, hook)


def mask_dropped_at_capture(_folder):
    """What SGLang does to the DFlash family unless we stop it."""
    from sglang_lilicorr.host.attention.mask import mask_to_capture

    def hook(original, graphs):
        original(graphs)

    around(mask_to_capture, hook)


def added_item(folder):
    """While the file `item` exists, each step reads one value on the host."""

    def hook(original, *args):
        path = original(*args)
        if Path(folder, "item").exists():
            path.lengths[0].item()
        return path

    around(accept, hook)


def triton_in_graphs(_folder):
    from harness.stand_ins import triton

    triton.record_launches()


def gpu_kernels(_folder):
    """Without a GPU: stand-ins under SGLang's FlashAttention, FlashInfer and prefill graphs."""
    if not ON_GPU:
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

        from harness.stand_ins import flash_attention, flashinfer, prefill_graphs
        from sglang_lilicorr.host.cpu_platform.platform import PortableCpuPlatform

        for stand_in in (flash_attention, flashinfer, prefill_graphs):
            stand_in.install()
        PortableCpuPlatform.supports_speculative_draft_attention_backend = lambda *_: True
        register_resolution_hook("handle_cpu_backends")(lambda *_: None)  # It forces a sampler.


def gpu_defaults(_folder):
    """The CPU platform then changes no default that the flags leave open."""
    from sglang_lilicorr.host.cpu_platform import defaults

    around(defaults.changed_defaults, lambda *_: {})


def no_memory_to_sample(_folder):
    """What a GPU's allocator raises. A CPU's would take the memory."""

    def hook(*_args, **_kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    around(TreeSampler.sample, hook)


def blackwell_kernels(_folder):
    if not ON_GPU:
        from harness.stand_ins import trtllm

        trtllm.install()


def oracle_drafts(folder):
    """For targets that have no trained drafter: draft `oracle.json`, with every 5th token wrong."""

    def hook(original, drafter, batch, width):
        draft = original(drafter, batch, width)
        tree = draft.tree
        if (path := Path(folder, "oracle.json")).exists():
            known = torch.tensor(json.loads(path.read_text()))
            positions = batch.seq_lens[:, None] + tree.depths[:, 1:]
            right = known[positions.clamp(max=len(known) - 1)]
            tree.tokens[:, 1:] = torch.where(positions % 5 == 0, right ^ 1, right)
        return draft

    around(Drafter.propose, hook)


def _host_buffers():
    from sglang.srt.model_executor.input_buffers import _forward_input_buffer_pool as pool

    return [buffer for (name, *_), buffer in pool.items() if name == "seq_lens_cpu"]


def _observe(folder, step, batch):
    if not Path(folder, "launches.jsonl").exists() or batch.forward_mode.is_extend():
        return step()
    host = [batch.seq_lens_cpu, batch.spec_info.nxt_kv_lens_cpu]
    seen = Step(host + _host_buffers())
    if batch.seq_lens_cpu is not None:
        seen.syncs.append("the scheduler waited for the lengths")
    with Transfers(seen), seen:
        result = step()
    record = {"requests": len(batch.reqs), "syncs": seen.syncs, "launches": seen.launches}
    note(folder, "launches", record)
    return result


def _as_one_launch(original, *args, **kwargs):
    return kernel(original)(*args, **kwargs)


def launches(folder):
    """Each decode step's host syncs and launches. A graph replay is one launch, as on a GPU."""
    from sglang_lilicorr.host.cpu_platform.graph_backend import ReplayBackend
    from sglang_lilicorr.host.speculative.worker import LiLiCorrWorker

    def hook(original, worker, batch, *rest):
        return _observe(folder, lambda: original(worker, batch, *rest), batch)

    around(LiLiCorrWorker.decode, hook)
    around(ReplayBackend.replay, _as_one_launch)


def stock_launches(folder):
    """The same for stock, and never more than it has on a GPU, where it fuses these parts."""
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool as Pool
    from sglang.srt.models.dflash import DFlashAttention as Layer
    from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2

    from sglang_lilicorr.host.cpu_platform.graph_backend import ReplayBackend

    def hook(original, worker, batch, **kwargs):
        return _observe(folder, lambda: original(worker, batch, **kwargs), batch)

    def uncounted(original, *args):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return original(*args)

    around(DFlashWorkerV2.forward_batch_generation, hook)
    around(DFlashWorkerV2._accept_block, _as_one_launch)
    around(ReplayBackend.replay, _as_one_launch)
    for part in (Layer.kv_proj_only, Layer.apply_k_norm, Layer.apply_k_rope):
        around(part, uncounted)
    around(Pool.set_kv_buffer_prefix_valid, uncounted)


def scripted_widths(folder):
    """For tests, which need only a short profile."""
    profile.SECONDS = 1.0
    scriptable(folder)


def scriptable(folder):
    """While `script.json` exists, the steps take its widths in turn."""
    scripts = {}

    def hook(original, policy, load):
        chosen, path = original(policy, load), Path(folder, "script.json")
        if not path.exists():
            return chosen
        policy._reason = Reason.CHOSEN  # The policy's own reason was for another width.
        version = path.stat().st_mtime_ns
        return next(scripts.setdefault(version, itertools.cycle(json.loads(path.read_text()))))

    around(WidthPolicy.choose, hook)


def unlearning(_folder):
    """Under automatic width too, a request's drafts then depend on that request alone."""
    os.environ |= {"SGLANG_LILICORR_CALIBRATE": "0", "SGLANG_LILICORR_SHORTLIST": "0"}
    os.environ["SGLANG_LILICORR_KEEP_WINDOW"] = "0"
    skip(WindowChoice.rival_for)


def small_windows(_folder):
    """The tiny models' drafters have seen less than a server's smallest window."""
    window_choice.SIZES = (32, 128)


def two_widths(_folder):
    """Each graph takes the interpreter a long time."""
    around(candidate_widths, lambda _original, widest, **_: (1, widest))


def widths_in_between(_folder):
    """As on a GPU."""
    around(candidate_widths, lambda original, widest, **_: original(widest, in_between=True))


def fewer_graphs(_folder):
    """As on a GPU whose user has not listed the graphs' batch sizes."""
    from sglang_lilicorr.host.speculative.graph_sizes import keeps_every_graph

    around(keeps_every_graph, lambda *_: False)


def second_rank_disagrees(_folder):
    from sglang.srt.layers.sampler import Sampler

    from sglang_lilicorr.host.sampling.draws import TreeDraw
    from sglang_lilicorr.host.scheduler.ranks import Ranks
    from sglang_lilicorr.host.speculative.draft_model import LiLiCorrTreeDraftModel

    def propose(original, *args):
        lattice, marginals = proposal = original(*args)
        if Ranks().is_leader:
            return proposal
        return type(proposal)(lattice._replace(tokens=lattice.tokens ^ 1), marginals.flip(-1))

    def draw(original, *args, **kwargs):
        return original(*args, **kwargs) + (0 if Ranks().is_leader else 1)

    around(LiLiCorrTreeDraftModel.propose, propose)
    around(Sampler.forward, draw)
    around(TreeDraw.run, draw)


def without_head(_folder):
    os.environ["SGLANG_LILICORR_HEAD"] = "0"


def without_lookup(_folder):
    os.environ["SGLANG_LILICORR_LOOKUP"] = "0"


def quantised_lm_head(_folder):
    """The target's head in int8 behind SGLang's `quant_method`. SGLang's own methods need a GPU."""
    from harness.models.tiny import to_int8
    from sglang_lilicorr.host.cpu_platform.linear import use_cpu_linear

    class Int8Method:
        def apply(self, layer, x, bias=None):
            return x @ (layer.weight * layer.weight_scale).T

    def hook(original, model):
        original(model)
        if type(model).__name__.endswith("ForCausalLM"):
            codes, model.lm_head.weight_scale = to_int8(model.lm_head.weight.data)
            model.lm_head.weight = torch.nn.Parameter(codes, requires_grad=False)
            model.lm_head.quant_method = Int8Method()

    around(use_cpu_linear, hook)


def modelslim_in_float32(_folder):
    """SGLang wants 16 bits for any target with a description, even if no layer is quantised."""
    from sglang.srt.layers.quantization.modelslim.modelslim import ModelSlimConfig

    ModelSlimConfig.get_supported_act_dtypes = classmethod(lambda _: [torch.float32])


def stock_dspark(folder):
    """Stock's DSpark model on each of our blocks: its logits along its best path among our K."""
    from sglang_lilicorr.host.speculative.draft_model import LiLiCorrTreeDraftModel

    built = []

    def build(original, ours, target, slots):
        from sglang.srt.models.dspark import DSparkDraftModel
        from sglang.srt.runtime_context import get_spec
        from transformers import Qwen3Config

        from harness.models import layouts

        original(ours, target, slots)
        note = Path(get_spec().speculative_draft_model_path, "source.json")
        source = Path(json.loads(note.read_text())["drafter"])
        stock = DSparkDraftModel(Qwen3Config.from_pretrained(source))
        stock.load_weights(layouts.read(source)[1].items())
        stock.attach_shared_modules(embed_tokens=target.model.embed_tokens, lm_head=target.lm_head)
        built.append(stock)

    def forward(ours, input_ids, positions, forward_batch, *args, **kwargs):
        if forward_batch.batch_size == 1:
            (stock,), before, rows = built, input_ids[:1], []
            hidden = stock.forward(input_ids, positions, forward_batch).hidden_states
            for base in stock.compute_base_logits(hidden)[0]:
                bias, _ = stock.markov_head.step_bias(before, hidden_states=None, state=None)
                logits, candidates = base + bias[0], base.topk(ours.drafter_config.topk).indices
                before = candidates[logits[candidates].argmax(keepdim=True)]
                rows.append(logits.tolist())
            note(folder, "stock_dspark", {"logits": rows})
        inputs = input_ids, positions, forward_batch
        return super(LiLiCorrTreeDraftModel, ours).forward(*inputs, *args, **kwargs)

    around(LiLiCorrTreeDraftModel.borrow_from, build)
    LiLiCorrTreeDraftModel.forward = forward


def seeded_requests(_folder):
    """Seeds the sampler from each request's id, whatever the server has drawn before."""
    from sglang_lilicorr.host.speculative.worker import LiLiCorrWorker

    def hook(original, worker, batch, *rest):
        torch.manual_seed(zlib.crc32(batch.reqs[0].rid.encode()))
        return original(worker, batch, *rest)

    around(LiLiCorrWorker.prefill, hook)


def forwards(folder):
    """Each forward of a diffusion model, as stock's algorithms count none."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    def hook(original, runner, forward_batch, **kwargs):
        note(folder, "forwards", forward_batch.batch_size)
        return original(runner, forward_batch, **kwargs)

    around(ModelRunner.forward, hook)


def dllm_syncs(folder):
    """Each diffusion forward's host syncs and launches, from the rows to the written tokens."""
    from sglang_lilicorr.diffusion.step import advance
    from sglang_lilicorr.host.cpu_platform.graph_backend import ReplayBackend
    from sglang_lilicorr.host.diffusion.runner import forward_batch_of

    step = None

    def note_host_lengths(original, *args):
        batch = original(*args)
        step.host.append(batch.seq_lens_cpu)
        return batch

    def hook(original, denoiser, reqs):
        nonlocal step
        step = Step(_host_buffers())
        step.steps = 0
        with Transfers(step), step:
            replayed = original(denoiser, reqs)
        seen = {"syncs": step.syncs, "launches": step.launches, "steps": step.steps}
        note(folder, "dllm_syncs", seen | {"replayed": replayed})
        return replayed

    def count(original, *args, **kwargs):
        step.steps += 1
        return original(*args, **kwargs)

    around(advance, count)
    around(Denoiser.step, hook)
    around(forward_batch_of, note_host_lengths)
    around(ReplayBackend.replay, _as_one_launch)


def stock_dllm_syncs(folder):
    """The same of stock's algorithms."""
    from sglang.srt.managers.tp_worker import TpModelWorker

    from sglang_lilicorr.host.cpu_platform.graph_backend import ReplayBackend

    def hook(original, worker, batch, **kwargs):
        step = Step([batch.seq_lens_cpu, *_host_buffers()])
        with Transfers(step), step:
            result = original(worker, batch, **kwargs)
        note(folder, "dllm_syncs", {"syncs": step.syncs, "launches": step.launches})
        return result

    around(TpModelWorker.forward_batch_generation, hook)
    around(ReplayBackend.replay, _as_one_launch)


def guesses_in_place(_folder):
    """Guessed rows then overwrite the real block's KV."""
    from sglang_lilicorr.host.diffusion.runner import forward_batch_of

    def hook(original, rows, _table_rows, runner):
        return original(rows, [row.req.kv.req_pool_idx for row in rows], runner)

    around(forward_batch_of, hook)


def no_reserve(_folder):
    """Admits requests as if each would end at once."""
    from sglang_lilicorr.host.compat.installed import names

    names.CLIP_MAX_NEW_TOKENS = 0


def stock_nemotron(_folder):
    """Stock's algorithm asks for a GPU, though it has all that a CPU needs."""
    from sglang.srt.arg_groups.overrides import declare_resolution
    from sglang.srt.dllm.algorithm.nemotron_fast_diffuser import NemotronFastDiffuser as Stock

    own = {"disable_radix_cache": True, "chunked_prefill_size": -1}
    Stock.configure_server_args = lambda args: declare_resolution(args, "a test", **own)
    Stock.validate_worker_device = lambda *_: None
    Stock.required_attention_backend, Stock.supported_attention_backends = "portable", ("portable",)
