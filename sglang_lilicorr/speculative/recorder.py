"""The step's side of a recording: it picks rows on the device, and sends them after itself."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sglang_lilicorr.interfaces import Batch, DraftRunner, Request, VerifySlots
from sglang_lilicorr.kernels.events import Event
from sglang_lilicorr.kernels.spans import span_peaks, tokens_to_search
from sglang_lilicorr.kernels.transfer import upload
from sglang_lilicorr.recording.consent import KEY, opts_out, sessions_in
from sglang_lilicorr.recording.format import ANSWER_TOKENS, TOP_K, quantise
from sglang_lilicorr.recording.store import Store
from sglang_lilicorr.recording.transcript import Take, Transcript, add_paths, add_prompts
from sglang_lilicorr.recording.writer import Writer
from sglang_lilicorr.speculative.config import RecordingConfig, SpeculativeConfig
from sglang_lilicorr.tree.accept import AcceptResult

ROWS_AT_ONCE = 512
_SPAN_SIZE = 128
_LONGEST_PREFILL = 600.0
"""Seconds. SGLang forgets a request that is aborted between two chunks."""


@dataclass
class _Running:
    req: Request
    transcript: Transcript | None
    """None once it is cut short, or was never begun."""
    prompt: int
    answered: int
    """Before a retraction."""
    since: float = field(default_factory=time.monotonic)


class Recorder:
    def __init__(
        self, config: SpeculativeConfig, recording: RecordingConfig, runner: DraftRunner
    ) -> None:
        self._folder = recording.folder
        self._store = Store(*recording)
        self._writer = Writer(self._store)
        self._running: dict[int, _Running] = {}
        self._dropped, self._device = 0, runner.device
        self._module = torch.get_device_module(runner.device)
        self._stream = self._module.Stream()
        size = config.drafter.hidden_size * len(config.drafter.target_layer_ids)
        nodes = len(runner.slot_table) * config.shape.width
        self._nodes = torch.empty(nodes, size, dtype=runner.dtype, device=runner.device)

    def prefill(self, batch: Batch, prompts: int, aux_hidden: Tensor) -> None:
        """The requests after the first `prompts` are running ones, in a mixed chunk."""
        transcripts, positions, rows, offset = [], [], [], 0
        spans = zip(batch.reqs, batch.prefix_lens, batch.extend_lens, strict=True)
        for index, (req, first, count) in enumerate(spans):
            if index < prompts:
                self._begin(req, first)
            if (transcript := self._transcript_of(req)) is not None:
                transcripts.append(transcript)
                positions.append(transcript.kept(first, first + count))
                rows += (positions[-1] - first + offset).tolist()
            offset += count
        if rows:
            places = upload(rows, aux_hidden.device).split(ROWS_AT_ONCE)
            parts = zip(*(quantise(aux_hidden[some]) for some in places), strict=True)
            self._send(partial(add_prompts, transcripts, positions), *map(torch.cat, parts))

    def keep_nodes(self, aux_hidden: Tensor) -> None:
        """Inside the verify's graph."""
        self._nodes[: len(aux_hidden)].copy_(aux_hidden)

    def verify(
        self, batch: Batch, slots: VerifySlots, logits: Tensor
    ) -> Callable[[AcceptResult], None] | None:
        """Before sampling overwrites the `logits`. The result takes the accepted paths."""
        found = {row: one for row, one in enumerate(map(self._transcript_of, batch.reqs)) if one}
        if not found:
            return None
        rows, (ids, log_probs) = upload([*found], logits.device), likeliest(logits)

        def follow(accepted: AcceptResult) -> None:
            nodes = accepted.nodes[rows] + rows.unsqueeze(1) * slots.width
            spans = torch.stack([slots.lengths, accepted.ends], dim=1)[rows]
            parts = spans, *quantise(self._nodes[nodes]), ids[nodes], log_probs[nodes]
            self._send(partial(add_paths, [*found.values()]), *parts)

        return follow

    def end_finished(self) -> None:
        """Once the scheduler has read a result."""
        overdue = time.monotonic() - _LONGEST_PREFILL
        for key, one in [*self._running.items()]:
            is_lost = not one.req.output_ids and one.since < overdue
            if one.req.finished() or one.req.is_retracted or is_lost:
                self._end(self._running.pop(key))

    def report(self) -> dict[str, object]:
        where = {"folder": str(self._folder), "cap": self._store.limit}
        return {**where, "dropped": self._dropped, **self._writer.counts}

    def _begin(self, req: Request, cached: int) -> None:
        text = req.full_untruncated_fill_ids
        if (known := self._running.get(id(req))) is not None:
            if known.prompt == len(text):  # Another chunk.
                return
            self._end(known)
        transcript = None
        custom_params = req.sampling_params.custom_params or {}
        # A drafter that trains on the recording serves every salt, so a salted request must opt in.
        has_agreed = custom_params.get(KEY) is True or not req.cache_salt
        is_private = opts_out(custom_params) or not has_agreed
        sessions = sessions_in(custom_params)
        if _is_text(req) and self._writer.is_behind:
            self._dropped += not is_private
        elif _is_text(req):
            namespace = repr((req.lora_id, req.cache_salt))
            transcript = Transcript(np.array(text, dtype=np.int32), namespace, is_private, sessions)
            self._writer.begin(transcript, cached)
        self._running[id(req)] = _Running(req, transcript, len(text), len(req.output_ids))

    def _transcript_of(self, req: Request) -> Transcript | None:
        if (one := self._running.get(id(req))) is None or one.transcript is None:
            return None
        is_behind, is_private = self._writer.is_behind, one.transcript.is_private
        if is_behind or len(req.output_ids) - one.answered >= (1 if is_private else ANSWER_TOKENS):
            self._dropped += is_behind and not is_private
            self._end(one)
        return one.transcript

    def _end(self, one: _Running) -> None:
        if one.transcript is not None:
            self._writer.end(one.transcript, one.req.output_ids[one.answered :])
        one.transcript = None

    def _send(self, take: Take, *tensors: Tensor) -> None:
        """On a stream of its own, so that the next forward does not wait for the copy."""
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream):
            copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            copied = Event(self._device)

        def job(_sources: object = tensors) -> None:  # They must outlive the copy.
            while not copied.has_passed():
                time.sleep(0.002)
            take([copy.numpy() for copy in copies])

        self._writer.later(job, sum(copy.nbytes for copy in copies))


def likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's best tokens, with their log-probabilities among themselves."""
    vocab_size = logits.shape[1]
    ids = None
    if vocab_size // _SPAN_SIZE > 2 * TOP_K:  # With fewer spans, most would be searched anyway.
        best_spans = span_peaks(logits, _SPAN_SIZE).topk(TOP_K).indices
        ids = tokens_to_search(best_spans, _SPAN_SIZE, vocab_size)
        logits = logits.gather(1, ids)
    best, columns = logits.topk(TOP_K)
    tokens = columns if ids is None else ids.gather(1, columns)
    return tokens, best.float().log_softmax(1)


def _is_text(req: Request) -> bool:
    is_text = req.multimodal_inputs is None and req.input_embeds is None
    return is_text and not req.rid.startswith("HEALTH_CHECK")
