"""The patches of a LILICORR scheduler. Its worker installs them, so no other server sees any."""

from sglang_lilicorr.host import patching
from sglang_lilicorr.host.adapters import (
    aux_hidden,
    disaggregation,
    draft_overrides,
    last_layer,
    recurrent,
    reserve,
)
from sglang_lilicorr.host.adapters.attention import mask
from sglang_lilicorr.host.adapters.output import (
    figures,
    internals,
    runs,
    sessions,
    stop_regex,
    streams,
)
from sglang_lilicorr.host.adapters.sampling import grammar
from sglang_lilicorr.host.adapters.scheduler import (
    admission,
    capacity,
    gate,
    recording,
    server_info,
    target_weights,
    weights,
)
from sglang_lilicorr.host.api import LayerKind
from sglang_lilicorr.host.installed import draft_ring, worker_patches


def install(kind: LayerKind) -> None:
    models = aux_hidden, last_layer, draft_overrides, reserve, mask, grammar
    scheduler = admission, capacity, gate, recording, server_info, disaggregation
    updates = weights, target_weights
    output = figures, internals, runs, sessions, stop_regex, streams
    modules = *models, *scheduler, *updates, *output, worker_patches, draft_ring
    patching.install(patching.patches_in(*modules))
    if kind is LayerKind.RECURRENT:
        patching.install(patching.patches_in(recurrent))
