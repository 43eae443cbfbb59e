"""A request's `custom_params` beat the server's preferred ones, also where a route drops them."""

import pytest

pytestmark = pytest.mark.matrix

PREFERRED = '--preferred-sampling-params {"custom_params":{"speculate":false}}'


def test_a_request_can_ask_for_the_drafts_that_the_server_prefers_off(launch):
    def drafts_after(route, **body):
        before = server.state()["lilicorr"]["drafts"]
        assert server.post(route, **body).ok
        return server.state()["lilicorr"]["drafts"] - before

    on = {"custom_params": {"speculate": True}}
    greedy = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}
    with launch(PREFERRED) as server, server.scripted(8):
        assert drafts_after("/generate", text="Greet Lima", sampling_params=greedy) == 0
        assert drafts_after("/generate", text="Greet Lima", sampling_params=greedy | on) > 0
        model = server.state()["served_model_name"]
        response = {"model": model, "input": "Greet Lima", "temperature": 0}
        assert drafts_after("/v1/responses", **response) == 0
        assert drafts_after("/v1/responses", **response, **on) > 0
