"""A probe that traces every forward of a CPU server, plain or speculative."""

import time

from harness.probes.seams import around, note


def install(folder):
    """For `Server.recording("forwards")`. A forward lasts until the next one starts."""
    from sglang.srt.managers.scheduler import Scheduler

    def hook(original, scheduler, batch, *args, **kwargs):
        is_prefill = batch.forward_mode.is_extend()
        record = {
            "start": time.perf_counter(),
            "requests": len(batch.reqs),
            "prompt_tokens": sum(batch.extend_lens) if is_prefill else 0,
        }
        result = original(scheduler, batch, *args, **kwargs)
        record["end"] = time.perf_counter()
        record["width"] = result.speculative_num_draft_tokens or 1
        accepted = result.accept_lens
        record["tokens"] = record["requests"] if accepted is None else int(accepted.sum())
        note(folder, "forwards", record)
        return result

    around(Scheduler.run_batch, hook)
