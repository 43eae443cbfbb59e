"""What a server records is what the target computed, and a drafter can be swapped under load."""

import json
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from harness import agent_model, tiny
from harness.servers import rounds
from sglang_lilicorr.checkpoint.identity import shapes_kv
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.cli.server import local_session
from sglang_lilicorr.data import chat, read_prompts
from sglang_lilicorr.recording.format import REQUESTS, Name
from sglang_lilicorr.target.model import Target
from sglang_lilicorr.training.online.recorded import Recorded, Recording

FLAGS = "--tp-size 2 --chunked-prefill-size 32 --enable-mixed-chunk"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recording")


@pytest.fixture(scope="module")
def recorder(launch, folder):
    with launch(FLAGS, SGLANG_LILICORR_RECORD=folder) as server:
        yield server


def recorded(server, folder, count):
    """The answers on disk, once `count` are."""
    for _ in range(200):
        if len(paths := sorted((folder / REQUESTS).glob("*.safetensors"))) >= count:
            break
        time.sleep(0.05)
    recording = Recording(folder, print)
    assert server.state()["lilicorr"]["recording"]["failed"] == 0
    names = [(path, Name.parse(path.name)) for path in paths]
    return [Recorded(p, 0, n.length, n.start, n.key, recording).read() for p, n in names]


def test_rows_are_the_targets_own_also_from_the_prefix_cache(recorder, folder, models, tokenizer):
    history = agent_model.prompt(tokenizer, "Greet Oslo and then Lima, Cairo and Paris too " * 2)
    prompts = [history + agent_model.prompt(tokenizer, f"Add twice {n}") for n in range(1, 7)]

    def ask(prompt, **params):
        return recorder.generate(prompt, 40, custom_params=params)

    with recorder.scripted(16, 1, 4, 1, 1), ThreadPoolExecutor(4) as pool:
        ask([*history, 7], record=False)  # It alone computes the shared prefix.
        answers = list(pool.map(ask, prompts))
        prompts.append(prompts[0] + answers[0]["output_ids"] + prompts[1][len(history) :])
        answers.append(ask(prompts[-1]))
    assert answers[-1]["meta_info"]["cached_tokens"] > len(prompts[0]) + 30
    assert sum(answer["meta_info"]["cached_tokens"] >= len(history) for answer in answers) > 2

    found = recorded(recorder, folder, len(prompts))
    texts = [p + answer["output_ids"] for p, answer in zip(prompts, answers, strict=True)]
    assert sorted(one.tokens.tolist() for one in found) == sorted(texts)
    target = Target.load(str(models[0]), torch.device("cpu"))
    layers = load_drafter(models[1])[0].target_layer_ids
    for one in found:
        wanted = target.forward(one.tokens[None], layers)[1][0, :-1]
        error = (one.aux_hidden[:-1] - wanted).norm(dim=1) / wanted.norm(dim=1)
        assert error.max() < 0.02
        best = target.model(one.tokens[None]).logits[0, one.start - 1 : -1].topk(16).values
        is_near = (one.top_log_probs[one.start :] - best.log_softmax(1)).abs().amax(1) < 0.05
        assert is_near.float().mean() > 0.7  # A prefill's tokens have no teacher.
        assert one.top_ids[one.start :, 0].tolist() == one.tokens[one.start :].tolist()
    assert not any(
        path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in folder.rglob("*")
    )
    assert "true or false" in recorder.request(history, 4, custom_params={"record": "no"}).text


def test_recording_waits_for_nothing(launch, adding, tmp_path):
    with (
        launch(
            "--attention-backend fa3", "gpu_kernels", "launches", SGLANG_LILICORR_RECORD=tmp_path
        ) as server,
        server.scripted(16, 1),
        server.recording("launches") as steps,
    ):
        server.generate(adding, 20)
        assert len(recorded(server, tmp_path, 1)) == 1
    assert len(steps) > 3 and not any(step["syncs"] for step in steps)


def test_a_disk_that_fails_harms_no_request(recorder, folder, adding, plain):
    (folder / REQUESTS).rename(folder / "away")
    try:
        answer = recorder.generate(adding, 20)
        for _ in range(200):
            if failed := recorder.state()["lilicorr"]["recording"]["failed"]:
                break
            time.sleep(0.05)
    finally:
        (folder / "away").rename(folder / REQUESTS)
    assert answer["output_ids"] == plain.generate(adding, 20)["output_ids"]
    assert failed == 1 and "could not record 1 requests" in recorder.log()


def changed(source, folder, is_changed):
    config, tensors = load_drafter(source)
    noise = tiny.random_tensors(config)
    new = {n: t + 0.3 * t.float().std().nan_to_num() * noise[n] / 0.2 for n, t in tensors.items()}
    new = {n: t for n, t in new.items() if is_changed(n, config) and n != "d2t"}
    return tiny.save_drafter(folder, config, tensors | new)


def swap(server, drafter, **options):
    return server.post("/update_weights_from_disk", model_path=str(drafter), **options).json()


def trees(server, prompt):
    """Without `recording`, which would empty the cache."""
    (server.folder / "script.json").write_text("[16]")
    (path := server.folder / "steps.jsonl").write_text("")
    answer = server.generate(prompt, 30)
    lines = path.read_text().splitlines()
    lines = list(dict.fromkeys(lines))[: rounds([answer])[0] - 1]  # Each rank writes its own.
    return answer["meta_info"]["cached_tokens"], [json.loads(line)["tokens"] for line in lines]


@pytest.mark.parametrize("keeps_kv", [True, False])
def test_a_swap_under_load(keeps_kv, recorder, launch, models, adding, plain, tmp_path):
    new = changed(models[1], tmp_path, lambda *which: not (keeps_kv and shapes_kv(*which)))
    assert swap(recorder, models[1])["success"]
    _, before = trees(recorder, adding)
    (recorder.folder / "script.json").write_text("[2, 1]")
    with ThreadPoolExecutor(1) as pool:
        (steps := recorder.folder / "steps.jsonl").write_text("")
        running = pool.submit(recorder.generate, adding, 200, ignore_eos=True)
        while not steps.stat().st_size:
            time.sleep(0.01)
        assert swap(recorder, new)["success"]
        if keeps_kv:
            assert not running.done()
    assert (
        running.result()["output_ids"] == plain.generate(adding, 200, ignore_eos=True)["output_ids"]
    )
    cached, after = trees(recorder, adding)
    assert bool(cached) == keeps_kv
    with launch("--speculative-num-draft-tokens 16", drafter=new) as fresh:
        assert before != after == trees(fresh, adding)[1]
    assert recorder.state()["lilicorr"]["drafter"]["path"] == str(new)
    assert recorder.state()["lilicorr"]["draft_forwards"]["replayed"] > 0
    names = local_session().get(f"{recorder.url}/v1/models").json()["data"]
    assert [one["id"] for one in names] == [str(models[0])]


def test_a_wrong_or_broken_drafter_is_refused(recorder, models, adding, tmp_path):
    config, tensors = load_drafter(models[1])
    assert swap(recorder, models[1])["success"]
    _, before = trees(recorder, adding)
    not_finite = tensors | {"norm.weight": tensors["norm.weight"] * torch.nan}
    (tiny.save_drafter(tmp_path / "cut", config, tensors) / "model.safetensors").write_bytes(
        b"\0" * 9
    )
    (tiny.save_drafter(tmp_path / "json", config, tensors) / "config.json").write_text("{")
    for cause, drafter in {
        "not valid JSON": tmp_path / "json",
        "not finite": tiny.save_drafter(tmp_path / "nan", config, not_finite),
        "`rope_theta` is 5": tiny.save_drafter(
            tmp_path / "a", replace(config, rope_theta=5), tensors
        ),
        "cannot be read": tmp_path / "cut",
        "block_size": tiny.save_drafter(
            tmp_path / "b", config, tensors, block_size="eight", dflash_config={}
        ),
    }.items():
        answer = swap(recorder, drafter)
        assert not answer["success"] and "old drafter goes on" in answer["message"]
        assert cause in answer["message"]
    assert "weight_version" in swap(recorder, models[1], weight_version="2")["message"]
    assert trees(recorder, adding)[1] == before


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["DFlash", "DFlash2", "reduced DSpark"])
def test_every_kind_of_drafter_swaps(kind, zygote, tmp_path):
    tiny.save_target("llama", tmp_path / "target")
    old = tiny.save_drafter(tmp_path / "old", tiny.KINDS[kind])
    new, found = changed(old, tmp_path / "new", lambda *_: True), []
    flags = "--speculative-algorithm LILICORR --speculative-num-draft-tokens 12 --dtype float32"
    flags += " --skip-tokenizer-init --cuda-graph-bs-decode 1 --speculative-draft-model-path"
    for drafter in (old, new):
        with zygote.serve(
            "--model-path", tmp_path / "target", flags, drafter, probes=["steps"]
        ) as one:
            found.append(trees(one, [5, 6, 7, 8])[1])
            assert swap(one, new)["success"]
            found.append(trees(one, [5, 6, 7, 8])[1])
    assert found[0] != found[1] == found[2] == found[3]


def test_a_chat_with_tools_is_read_as_the_server_reads_it(launch, models, tokenizer, tmp_path):
    template = "{{ tools | tojson }}{{ effort }}" + agent_model.TEMPLATE
    (tmp_path / "chat.jinja").write_text(template)
    call = {"id": "1", "function": {"name": "add", "arguments": '{"x": 3}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": x} for x in ("Add twice", "3")]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "It gave 3"},
    ]
    body = {"messages": messages, "tools": agent_model.TOOLS, "chat_template_kwargs": {"effort": 2}}
    flags = "--log-requests --log-requests-level 3 --log-requests-format json"
    with launch(
        f"{flags} --log-requests-target {tmp_path}/logs --chat-template {tmp_path}/chat.jinja "
        "--speculative-num-draft-tokens 2 --disable-decode-cuda-graph"
    ) as server:
        assert server.post("/v1/chat/completions", max_tokens=2, **body).ok
    (tmp_path / "chats.jsonl").write_text(json.dumps(body))
    (logged,) = read_prompts(str(next((tmp_path / "logs").iterdir())))
    (given,) = read_prompts(str(tmp_path / "chats.jsonl"))
    own = chat.load_tokenizer(str(models[0]), False)
    own.chat_template = template
    assert chat.render(own, given) == tokenizer.decode(logged[0]["content"])
    assert chat.encode(own, given) == chat.encode(own, logged)
