"""The patches of a LILICORR scheduler. Its worker installs them, so no other server sees any."""

from sglang_lilicorr.host import patching
from sglang_lilicorr.host.attention import mask
from sglang_lilicorr.host.compat.installed import draft_ring, worker_patches
from sglang_lilicorr.host.output import metrics, runs, sessions, stop_regex, streams
from sglang_lilicorr.host.speculative import internals
from sglang_lilicorr.host.sampling import grammar
from sglang_lilicorr.host.scheduler import (
    admission,
    capacity,
    gate,
    recording,
    server_info,
    target_weights,
)
from sglang_lilicorr.host.speculative import (
    aux_hidden,
    disaggregation,
    draft_overrides,
    last_layer,
    recurrent,
    reserve,
    swap,
)
from sglang_lilicorr.interfaces import LayerKind


def install(kind: LayerKind) -> None:
    models = aux_hidden, last_layer, draft_overrides, reserve, mask, grammar
    scheduler = admission, capacity, gate, recording, server_info, disaggregation
    updates = swap, target_weights
    output = figures, internals, runs, sessions, stop_regex, streams
    modules = *models, *scheduler, *updates, *output, worker_patches, draft_ring
    patching.install(patching.patches_in(*modules))
    if kind is LayerKind.RECURRENT:
        patching.install(patching.patches_in(recurrent))
