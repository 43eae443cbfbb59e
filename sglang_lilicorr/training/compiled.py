"""Compiles the parts of a drafter whose small operators take half of a CPU's training step."""

import torch

from sglang_lilicorr.kernels.native import on_native
from sglang_lilicorr.training.drafter import Drafter

_LEAST_SECONDS = 40 * 60
"""Compiling takes about eight minutes of a core, so a shorter training would not win it back."""
_LEAST_STEPS = 1000


def compile_if_it_pays(drafter: Drafter, seconds: float, steps: float) -> bool:
    """Compile if training has long to go, on a CPU with the compiler that built our kernels."""
    if seconds < _LEAST_SECONDS or steps < _LEAST_STEPS or not on_native(drafter.tap_scale):
        return False
    # If Inductor cannot build a part, as without Python's headers, that part runs as before.
    torch._dynamo.config.suppress_errors = True
    parts = [(drafter.backbone, "context"), (drafter, "likeliest"), (drafter.head, "forward")]
    for layer in drafter.backbone.layers:
        parts += [(layer, "before_context"), (layer, "after_context")]
        parts.append((layer.get_submodule("self_attn"), "attend_in_sequence"))
    for module, method in parts:
        setattr(module, method, torch.compile(getattr(module, method), dynamic=True))
    return True
