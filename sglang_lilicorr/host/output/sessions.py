"""This patch makes a streaming session keep only the KV of a turn that was really written."""

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.session.streaming_session import StreamingSession

from sglang_lilicorr.host.patching import Original, patch


@patch(
    "session.streaming_session.StreamingSession.try_cache_finished_req",
    remove_when="A streaming session keeps only committed KV.",
)
def _keep_only_written_kv(original: Original, sessions: StreamingSession, req: Req) -> bool:
    """SGLang takes the last token's reserved slot for a written one, which it seldom is.

    A recurrent state cannot go back to the turn's end, so the next turn computes it again.
    """
    kv = req.kv
    written = kv.kv_committed_len
    is_kept = original(sessions, req)
    if is_kept:
        kv.kv_committed_len = min(kv.kv_committed_len, written)
        if kv.holds_mamba:
            sessions.release_session(req.session.session_id)
    return is_kept
