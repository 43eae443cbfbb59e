"""SGLang's memory plan learns here how large the ring of draft KV is, in a version that has one."""

from sglang_lilicorr.host.compat.installed import draft_ring
from sglang_lilicorr.host.launch.config import process_config
from sglang_lilicorr.host.patching import Original, patch


@patch(*draft_ring.SIZING_FUNCTIONS, remove_when="An algorithm can state the size of its ring.")
def _size_the_ring(_original: Original, _drafter: object) -> int:
    """SGLang sizes the ring for a chain, and for latent attention in slots that form no pages."""
    return draft_ring.slots_per_request(process_config())
