"""Reads from SGLang's slot table which KV slots a step works in."""

import torch

from sglang_lilicorr.interfaces import Batch, VerifySlots


def read_slots(batch: Batch, width: int, widest: int) -> VerifySlots:
    """Return the `width` slots that follow each request's committed tokens.

    Call this before the verify forward. Under overlap scheduling, the table row of a finished
    request may be given to another request as soon as that forward is under way.
    """
    rows = batch.req_pool_indices
    lengths = batch.seq_lens
    positions = lengths.unsqueeze(1) + torch.arange(width, device=lengths.device)
    ids = batch.req_to_token_pool.req_to_token[rows.unsqueeze(1), positions].long()
    host_lengths = batch.seq_lens_cpu
    if host_lengths is None:
        # The previous step may still be running, and can add up to `widest` tokens.
        host_lengths = torch.tensor([req.kv.kv_committed_len + widest for req in batch.reqs])
    return VerifySlots(rows, lengths, positions, ids, host_lengths)
