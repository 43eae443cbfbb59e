"""What counts as an opt-out from recording."""

import pytest

from sglang_lilicorr.recording.consent import SESSIONS_KEY, opts_out, session_key, sessions_in
from sglang_lilicorr.recording.sessions import PrivateSessions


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


def test_a_later_process_knows_of_an_opt_out(tmp_path):
    private, other = session_key("private"), session_key("other")
    PrivateSessions(tmp_path).mark([private])
    later = PrivateSessions(tmp_path)
    assert later.has_any([other, private]) and not later.has_any([other])


def test_an_opt_out_holds_where_the_disk_cannot_keep_it(tmp_path):
    sessions = PrivateSessions(tmp_path / "gone")
    sessions.erase([key := session_key("private")])
    assert sessions.has_any([key])


def test_a_client_cannot_name_a_file():
    key = session_key("session")
    assert sessions_in({SESSIONS_KEY: ["../lilicorr-recording.json", key, 7]}) == [key]
