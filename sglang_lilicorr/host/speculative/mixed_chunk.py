"""Running requests inside a prefill. Each takes one token, drawn as in a decode step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sglang.srt.managers.schedule_batch import ScheduleBatch

from sglang_lilicorr.interfaces import Barrier
from sglang_lilicorr.speculative.sampling.penalties import is_affected
from sglang_lilicorr.speculative.state import DraftState


def prompts_in(batch: ScheduleBatch) -> int:
    """They stand before the running requests."""
    return len(batch.reqs) - len(batch.decoding_reqs or ())


@contextmanager
def up_to_date(batch: ScheduleBatch, state: DraftState, barrier: Barrier | None) -> Iterator[None]:
    """Under overlap scheduling, their grammars and answers would lack the step before."""
    with ExitStack() as stack:
        for row in range(prompts_in(batch), len(batch.reqs)) if barrier else ():
            req = batch.reqs[row]
            if req.grammar is not None and barrier:
                barrier()
            if is_affected(req) or req.custom_logit_processor:
                place = batch.req_pool_indices[row], batch.prefix_lens[row]
                bonus_token = int(batch.input_ids[row - len(batch.reqs)])
                stack.callback(req.output_ids.__delitem__, slice(len(req.output_ids), None))
                req.output_ids.extend(state.pending_output_ids(req, *place, bonus_token))
        yield
