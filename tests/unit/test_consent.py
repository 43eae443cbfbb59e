"""What counts as an opt-out from recording."""

import pytest

from sglang_lilicorr.recording.consent import PrivateSessions, opts_out, session_key


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ({"store": False}, True),
        ({"store": "False"}, True),
        ({"options": {"record": 0}}, True),
        ({"instances": ["text", {"custom_params": {"record": False}}]}, True),
        ({"store": True, "custom_params": {"record": True, "speculate": False}}, False),
        ({"store": None, "input_ids": [[0, 1]], "text": '{"record": false}'}, False),
        ({"properties": {"store": {"type": "string"}, "record": []}}, False),
    ],
)
def test_an_opt_out_is_found_at_any_depth(body, wanted):
    assert opts_out(body) == wanted


def test_no_private_session_is_forgotten_and_others_stay_recorded():
    sessions, keys = PrivateSessions(), [session_key(number) for number in range(20_000)]
    for key in keys[:10_000]:
        sessions.add(key)
    assert all(key in sessions for key in keys[:10_000])
    assert sum(key in sessions for key in keys[10_000:]) < 10
