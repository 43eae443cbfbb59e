"""Points in the device's work, which the host can ask about without waiting."""

import time
from typing import Any

import torch


class _HostEvent:
    """A CUDA event's interface, for a device that is done when a call returns."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._seconds - self._seconds)


def record_event(device: str) -> Any:
    if device != "cuda":
        return _HostEvent()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
