"""A probe that splits a CPU server's time into parts that add up.

Each timed function counts its own time, without that of the timed functions that it calls.
"""

import struct
import time
from collections import Counter
from functools import partial

from harness.probes.seams import around, note
from sglang_lilicorr.cpu import recorder
from sglang_lilicorr.kernels import native
from sglang_lilicorr.kernels.drafting_native import find_native, graft_native, grow_native
from sglang_lilicorr.speculative.drafter import Drafter
from sglang_lilicorr.speculative.sampling.sampler import TreeSampler
from sglang_lilicorr.speculative.step import DecodeStep

PARTS = (
    "Target: products",
    "Target: attention",
    "Target: small operators",
    "Draft: products",
    "Draft: attention",
    "Draft: small operators and head",
    "Draft: lookup and tree",
    "Sampling",
    "Our Python",
    "SGLang's Python",
)
_KERNELS = {"linear": "products", "attend": "attention"}
_OTHER_KERNELS = dict.fromkeys(("find", "graft", "grow"), "Draft: lookup and tree")
_OTHER_KERNELS |= dict.fromkeys(("accept", "commit"), "Our Python")


class _Clock:
    def __init__(self):
        self.seconds = Counter()
        self.model = "Target"
        self._part = "SGLang's Python"
        self._since = time.perf_counter()

    def switch(self, part):
        """Book the time so far, and return the part that it went to."""
        now, before = time.perf_counter(), self._part
        self.seconds[before] += now - self._since
        self._part, self._since = part, now
        return before

    def timed(self, part, function, *args, **kwargs):
        before = self.switch(part)
        try:
            return function(*args, **kwargs)
        finally:
            self.switch(before)

    def part_of(self, kernel):
        if kernel in _OTHER_KERNELS:
            return _OTHER_KERNELS[kernel]
        rest = "small operators" if self.model == "Target" else "small operators and head"
        return f"{self.model}: {_KERNELS.get(kernel, rest)}"


def install(folder):
    """For `Server.recording("parts")`: each forward's parts, until the next forward starts."""
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner

    clock = _Clock()
    names = {}
    latest = {}

    def remember_name(original, name, dtype):
        names[address := original(name, dtype)] = name
        return address

    def run_one_by_one(original, launches):
        start = 0
        while start < len(launches):
            address, fields = struct.unpack_from("qq", launches, start)
            end = start + 8 * (2 + fields)
            clock.timed(clock.part_of(names[address]), original, launches[start:end])
            start = end

    def replay(original, graph):
        return clock.timed(clock.part_of(None), original, graph)

    def draft(original, *args):
        clock.model = "Draft"
        result = original(*args)
        clock.model = "Target"
        return result

    def start_forward(original, scheduler, batch, *args, **kwargs):
        clock.switch("SGLang's Python")
        if latest:
            note(folder, "parts", latest | {"seconds": clock.seconds})
        latest.update(requests=len(batch.reqs), is_decode=batch.forward_mode.is_decode())
        clock.switch("SGLang's Python")
        clock.seconds.clear()
        return original(scheduler, batch, *args, **kwargs)

    around(native.entry_point_address, remember_name)
    around(native.run, run_one_by_one)
    around(recorder.Replay.run, replay)
    around(Drafter.propose, draft)
    around(Scheduler.run_batch, start_forward)
    around(DecodeStep.run, partial(clock.timed, "Our Python"))
    around(ModelRunner.forward, partial(clock.timed, "SGLang's Python"))
    for function in (TreeSampler.sample, ModelRunner.sample):
        around(function, partial(clock.timed, "Sampling"))
    for function in (find_native, graft_native, grow_native):
        around(function, partial(clock.timed, "Draft: lookup and tree"))
