"""The KV slots that a step works in."""

import torch

from sglang_lilicorr.interfaces import Batch, VerifySlots


def read_slots(batch: Batch, width: int, widest: int) -> VerifySlots:
    """Call it before any forward.

    Under overlap scheduling, a finished request's row may belong to another request as soon as the
    verify forward is under way. The step before, of at most `widest` tokens, may still be running.
    """
    rows, lengths, on_host = batch.req_pool_indices, batch.seq_lens, batch.seq_lens_cpu
    positions = lengths.unsqueeze(1) + torch.arange(width, device=lengths.device)
    ids = batch.req_to_token_pool.req_to_token[rows.unsqueeze(1), positions].long()
    if on_host is None:
        on_host = torch.tensor([req.kv.kv_committed_len + widest for req in batch.reqs])
    return VerifySlots(rows, lengths, positions, ids, on_host)
