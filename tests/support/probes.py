"""Observers and faults for a real server. The zygote installs them by name before it launches."""

import itertools
import json
import os
import zlib
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sglang_lilicorr.drafting.width import Mode
from sglang_lilicorr.kernels.launch import LaunchObserver, kernel
from sglang_lilicorr.runtime import patching
from sglang_lilicorr.runtime.cpu.recorder import needs_the_host

RUNTIME = "sglang_lilicorr.runtime."
REPLAY = RUNTIME + "cpu.graph_backend.ReplayBackend.replay"


def _append(folder, name, record):
    with Path(folder, f"{name}.jsonl").open("a") as file:
        print(json.dumps(record), file=file)


def steps(folder):
    """Each request's tree and accepted path."""

    def hook(original, tree, picks, *args):
        path = original(tree, picks, *args)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for row, length in enumerate(path.lengths.tolist()):
                nodes = path.nodes[row, :length].tolist()
                tokens, parents = (part[row, : picks.shape[1]].tolist() for part in tree[:2])
                _append(folder, "steps", {"tokens": tokens, "parents": parents, "path": nodes})
        return path

    patching.install({RUNTIME + "worker.accept": hook})


def lattices(folder):
    """The first request's lattice. Only for a server without graphs."""

    def hook(original, *args):
        lattice = original(*args)
        _append(folder, "lattices", [part[0].tolist() for part in lattice])
        return lattice

    patching.install({RUNTIME + "draft_model.LiLiCorrTreeDraftModel.lattice": hook})


def mask_dropped_at_capture(_folder):
    """What SGLang does to the DFlash family unless we stop it."""

    def hook(original, runner, num_tokens):
        runner.lilicorr_captured_mask = True
        return original(runner, num_tokens)

    from sglang_lilicorr.runtime.hooks import HOOKS

    (target,) = (name for name in HOOKS if name.endswith(".get_spec_info"))
    HOOKS[target] = hook


def triton_in_graphs(_folder):
    """Under Triton's interpreter: record its launches, with their arguments frozen."""
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    class Call:
        def __init__(self, *frozen):
            self.frozen = frozen

    # The tensors go in as arguments too, so that a replay hands over the ones it has computed.
    @kernel
    def launch_with(call, tensors):
        function, args, kwargs = call.frozen
        fresh = iter(tensors)
        args = [next(fresh) if torch.is_tensor(arg) else arg for arg in args]
        kwargs = {k: next(fresh) if torch.is_tensor(v) else v for k, v in kwargs.items()}
        run(function, *args, **kwargs)

    def launch(function, *args, **kwargs):
        tensors = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]
        launch_with(Call(function, args, kwargs), tensors)

    InterpretedFunction.run = launch


def oracle_drafts(folder):
    """For targets that have no trained drafter: draft `oracle.json`, with every 5th token wrong."""

    def hook(original, drafter, batch, mode):
        tree, proposal = original(drafter, batch, mode)
        if (path := Path(folder, "oracle.json")).exists():
            known = torch.tensor(json.loads(path.read_text()))
            positions = batch.seq_lens[:, None] + tree.depths[:, 1:]
            right = known[positions.clamp(max=len(known) - 1)]
            tree.tokens[:, 1:] = torch.where(positions % 5 == 0, right ^ 1, right)
        return tree, proposal

    patching.install({RUNTIME + "drafter.Drafter.propose": hook})


class _Step(LaunchObserver):
    """Counts launches. Tensors are the device's unless they stem from SGLang's host lengths."""

    def __init__(self, host_tensors):
        super().__init__()
        self.host = [tensor for tensor in host_tensors if tensor is not None]
        self.launches = []
        self.syncs = []

    def on_host(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return any(address == known.untyped_storage().data_ptr() for known in self.host)

    def launched(self, target, args, kwargs, result):
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        if not isinstance(target, torch._ops.OpOverload):
            self.launches.append(target.__name__)
        elif inputs and all(map(self.on_host, inputs)):
            self.host += [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        elif needs_the_host(target, args) or (
            target is torch.ops.aten.copy_.default and self.on_host(args[0])
        ):
            self.syncs.append(str(target))
        elif not target.is_view and "empty" not in str(target):
            self.launches.append(str(target))


class _Exports(TorchFunctionMode):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def __torch_function__(self, func, types, args=(), kwargs=None):
        exports = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu)
        if func in exports and not self.step.on_host(args[0]):
            self.step.syncs.append(func.__name__)
        return func(*args, **(kwargs or {}))


def _observe(folder, step, runners, batch):
    if not Path(folder, "launches.jsonl").exists() or batch.forward_mode.is_extend():
        return step()
    host = [batch.seq_lens_cpu, batch.spec_info.nxt_kv_lens_cpu]
    seen = _Step(host + [one.decode_cuda_graph_runner.buffers.seq_lens_cpu for one in runners])
    with _Exports(seen), seen:
        result = step()
    record = {"requests": len(batch.reqs), "syncs": seen.syncs, "launches": seen.launches}
    _append(folder, "launches", record)
    return result


def _as_one_launch(original, *args, **kwargs):
    return kernel(original)(*args, **kwargs)


def launches(folder):
    """Each decode step's host syncs and launches. A graph replay is one launch, as on a GPU."""

    def hook(original, worker, batch, *rest):
        runners = worker.drafter.runner, worker.model_runner
        return _observe(folder, lambda: original(worker, batch, *rest), runners, batch)

    patching.install(
        {RUNTIME + "worker.LiLiCorrWorker._decode": hook, REPLAY: _as_one_launch},
    )


def stock_launches(folder):
    """The same for stock, and never more than it has on a GPU, where it fuses these parts."""

    def hook(original, worker, batch, **kwargs):
        runners = worker.draft_model_runner, worker.model_runner
        return _observe(folder, lambda: original(worker, batch, **kwargs), runners, batch)

    def uncounted(original, *args):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return original(*args)

    worker = "sglang.srt.speculative.dflash_worker_v2.DFlashWorkerV2."
    layer = "sglang.srt.models.dflash.DFlashAttention."
    parts = [layer + name for name in ("kv_proj_only", "apply_k_norm", "apply_k_rope")]
    pool = "sglang.srt.mem_cache.memory_pool.MHATokenToKVPool."
    patching.install(
        {
            worker + "forward_batch_generation": hook,
            worker + "_accept_block": _as_one_launch,
            REPLAY: _as_one_launch,
            **dict.fromkeys([*parts, pool + "set_kv_buffer_prefix_valid"], uncounted),
        }
    )


def scripted_modes(folder):
    """While `modes.json` exists, the steps take its modes in turn."""
    script = {}

    def hook(original, policy, *args):
        path = Path(folder, "modes.json")
        if not path.exists():
            return original(policy, *args)
        version = path.stat().st_mtime_ns
        return Mode(
            *next(script.setdefault(version, itertools.cycle(json.loads(path.read_text()))))
        )

    patching.install({"sglang_lilicorr.drafting.width.WidthPolicy.choose": hook})


def two_widths(_folder):
    """Each graph takes the interpreter a long time."""
    modes = patching.instead(lambda shape, *_: [Mode(1), Mode(shape.width)])
    patching.install({RUNTIME + "shape.DraftShape.modes": modes})


def second_rank_disagrees(_folder):
    from sglang_lilicorr.runtime import ranks

    def lattice(original, *args):
        own = original(*args)
        return own if ranks.is_leader() else own._replace(tokens=own.tokens ^ 1)

    def picks(original, *args, **kwargs):
        return original(*args, **kwargs) + (0 if ranks.is_leader() else 1)

    patching.install(
        {
            RUNTIME + "draft_model.LiLiCorrTreeDraftModel.lattice": lattice,
            "sglang.srt.layers.sampler.Sampler.forward": picks,
        }
    )


def without_lookup(_folder):
    os.environ["SGLANG_LILICORR_LOOKUP"] = "0"


def quantised_lm_head(_folder):
    """The target's head in int8 behind SGLang's `quant_method`. SGLang's own methods need a GPU."""
    from tests.support.tiny import to_int8

    class Int8Method:
        def apply(self, layer, x, bias=None):
            return x @ (layer.weight * layer.weight_scale).T

    def hook(original, model):
        original(model)
        if type(model).__name__.endswith("ForCausalLM"):
            codes, model.lm_head.weight_scale = to_int8(model.lm_head.weight.data)
            model.lm_head.weight = torch.nn.Parameter(codes, requires_grad=False)
            model.lm_head.quant_method = Int8Method()

    patching.install({RUNTIME + "cpu.linear.pack_linears": hook})


def modelslim_in_float32(_folder):
    """SGLang wants 16 bits for any target with a description, even if no layer is quantised."""
    from sglang.srt.layers.quantization.modelslim.modelslim import ModelSlimConfig

    ModelSlimConfig.get_supported_act_dtypes = classmethod(lambda _: [torch.float32])


def stock_dspark(folder):
    """Stock's DSpark model on each of our blocks: its logits along its best path among our K."""
    built = []

    def build(original, ours, target, slots):
        from sglang.srt.models.dspark import DSparkDraftModel
        from sglang.srt.runtime_context import get_spec
        from transformers import Qwen3Config

        from tests.support import layouts

        original(ours, target, slots)
        note = Path(get_spec().speculative_draft_model_path, "source.json")
        source = Path(json.loads(note.read_text())["drafter"])
        stock = DSparkDraftModel(Qwen3Config.from_pretrained(source))
        stock.load_weights(layouts.read(source)[1].items())
        stock.attach_shared_modules(embed_tokens=target.model.embed_tokens, lm_head=target.lm_head)
        built.append(stock)

    def forward(original, ours, input_ids, positions, forward_batch, *args, **kwargs):
        if forward_batch.batch_size == 1:
            (stock,), before, rows = built, input_ids[:1], []
            hidden = stock.forward(input_ids, positions, forward_batch).hidden_states
            for base in stock.compute_base_logits(hidden)[0]:
                bias, _ = stock.markov_head.step_bias(before, hidden_states=None, state=None)
                logits, candidates = base + bias[0], base.topk(ours.drafter_config.topk).indices
                before = candidates[logits[candidates].argmax(keepdim=True)]
                rows.append(logits.tolist())
            _append(folder, "stock_dspark", {"logits": rows})
        return original(ours, input_ids, positions, forward_batch, *args, **kwargs)

    model = RUNTIME + "draft_model.LiLiCorrTreeDraftModel."
    patching.install({model + "borrow_from": build, model + "forward": forward})


def seeded_requests(_folder):
    """Seeds the sampler from each request's id, whatever the server has drawn before."""

    def hook(original, worker, batch, publish):
        torch.manual_seed(zlib.crc32(batch.reqs[0].rid.encode()))
        return original(worker, batch, publish)

    patching.install({RUNTIME + "worker.LiLiCorrWorker._prefill": hook})


def forwards(folder):
    """Each forward of a diffusion model, as stock's algorithms count none."""

    def hook(original, runner, forward_batch, **kwargs):
        _append(folder, "forwards", forward_batch.batch_size)
        return original(runner, forward_batch, **kwargs)

    patching.install({"sglang.srt.model_executor.model_runner.ModelRunner.forward": hook})


def dllm_syncs(folder):
    """Each diffusion step's host syncs, from the rows to the written tokens."""
    step = None

    def note_host_lengths(original, *args):
        batch = original(*args)
        step.host.append(batch.seq_lens_cpu)
        return batch

    def hook(original, denoiser, reqs):
        nonlocal step
        step = _Step([denoiser._forward.graphs.buffers.seq_lens_cpu])
        with _Exports(step), step:
            replayed = original(denoiser, reqs)
        _append(folder, "dllm_syncs", {"replayed": replayed, "syncs": step.syncs})
        return replayed

    patching.install(
        {
            RUNTIME + "dllm.denoiser.Denoiser._step": hook,
            RUNTIME + "dllm.denoiser.forward_batch_of": note_host_lengths,
            REPLAY: _as_one_launch,
        }
    )


def no_reserve(_folder):
    """Admits requests as if each would end at once."""
    from sglang_lilicorr.runtime.dllm import admission

    admission.CLIP_MAX_NEW_TOKENS = 0
