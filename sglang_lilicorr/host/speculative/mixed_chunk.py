"""Supports --enable-mixed-chunk, under which running requests join a prefill's batch.

Each of them gets one token there, which must be drawn as it would be in a decode step.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sglang.srt.managers.schedule_batch import ScheduleBatch

from sglang_lilicorr.interfaces import Barrier
from sglang_lilicorr.speculative.sampling.penalties import is_affected
from sglang_lilicorr.speculative.state import DraftState


def prompts_in(batch: ScheduleBatch) -> int:
    """Count the requests that are being prefilled. They come before the running ones."""
    return len(batch.reqs) - len(batch.decoding_reqs or ())


@contextmanager
def up_to_date(batch: ScheduleBatch, state: DraftState, barrier: Barrier | None) -> Iterator[None]:
    """Bring the running requests' grammars and `output_ids` up to date for the forward.

    Under overlap scheduling, both lack the tokens of the previous step. Penalties and logit
    processors need those in `output_ids`, so we add them. We remove them afterwards, because the
    scheduler will add them itself.
    """
    if barrier is None:
        yield
        return
    with ExitStack() as stack:
        for row in range(prompts_in(batch), len(batch.reqs)):
            req = batch.reqs[row]
            if req.grammar is not None:
                barrier()
            if is_affected(req) or req.custom_logit_processor:
                # The batch's tokens end with one for each running request.
                bonus_token = int(batch.input_ids[row - len(batch.reqs)])
                pending = state.pending_output_ids(
                    req, batch.req_pool_indices[row], batch.prefix_lens[row], bonus_token
                )
                stack.callback(req.output_ids.__delitem__, slice(len(req.output_ids), None))
                req.output_ids.extend(pending)
        yield
