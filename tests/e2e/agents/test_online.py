"""From a server without a drafter to an adapted one, by the commands."""

import json
import math
import random
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from harness.models import agent, layouts
from harness.servers.server import rounds, tokens
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.cli import app
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.http_client import Unreachable, local_session
from sglang_lilicorr.recording.format import Name, prompt_key
from sglang_lilicorr.training.online import general
from sglang_lilicorr.training.online.answers import PromptSender
from sglang_lilicorr.training.online.client import Client
from sglang_lilicorr.training.online.general_prompts import general_prompts
from sglang_lilicorr.training.report import Report
from sglang_lilicorr.training.settings import Settings
from sglang_lilicorr.training.spool import Spool

KEY = "--admin-api-key secret"
FLAGS = "--speculative-num-draft-tokens 8 --max-running-requests 16 --max-total-tokens 4096"


def lilicorr(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False).output


def questions(tokenizer, seed, count):
    rng = random.Random(seed)
    texts = (f"{rng.randrange(999)}. {agent.question(rng)}" for _ in range(count))
    return [agent.prompt(tokenizer, text) for text in texts]


def answers(server, prompts, **params):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda x: server.generate(x, 48, custom_params=params), prompts))


def drafter_of(server):
    return server.state()["lilicorr"]["drafter"]["fingerprint"]


@pytest.fixture(autouse=True)
def few_general_prompts(monkeypatch):
    monkeypatch.setattr(general, "HELD_OUT_PROMPTS", 16)
    monkeypatch.setattr(general, "TRAINING_PROMPTS", (24, 24))


@pytest.fixture(scope="module")
def ends_only(models, tmp_path_factory):
    """The target without a single layer."""
    folder = shutil.copytree(models[0], tmp_path_factory.mktemp("ends") / "target")
    tensors = load_file(folder / "model.safetensors")
    save_file({n: t for n, t in tensors.items() if "layers" not in n}, folder / "model.safetensors")
    return folder


def test_train_then_adapt_then_roll_back(
    launch, models, ends_only, tokenizer, tmp_path, monkeypatch
):
    unseen, env = questions(tokenizer, 1, 12), {"SGLANG_LILICORR_RECORD": tmp_path / "recording"}
    with launch(f"{FLAGS} {KEY}", "without_lookup", drafter="untrained", **env) as server:
        common = f"--server {server.url} --model-path {ends_only} --output {tmp_path}"
        with pytest.raises(LiLiCorrError, match="has 0 requests"):
            lilicorr(f"adapt {common}/early {KEY}")
        untrained = answers(server, unseen, record=False)

        prompts = models[0].parent / "prompts.jsonl"
        budget = "--tokens 3000 --epochs 4 --max-new-tokens 48 --batch-size 16 --self-written 0.1"
        said = lilicorr(f"train {common}/first --prompts {prompts} {budget} {KEY}")
        assert "Read 200 prompts" in said and "user\\n[text left out]<|im_end|>" in said
        assert "against 1 without a drafter" in said and "lilicorr adapt --server" in said
        first, trained = drafter_of(server), answers(server, unseen, record=False)
        assert sum(rounds(trained)) < 0.9 * sum(rounds(untrained))

        adapt = f"adapt {common}/adapted --epochs 8"
        with pytest.raises(LiLiCorrError, match="--admin-api-key"):
            lilicorr(adapt)
        assert not (tmp_path / "adapted").exists()

        # A user sends one of the general prompts. Only adapt's own files leave the recording.
        server.generate(agent.prompt(tokenizer, next(general_prompts(is_held_out=True))), 3)
        time.sleep(1)
        recorded = {*tmp_path.glob("recording/requests/*")}
        said = lilicorr(f"adapt {common}/adapted --epochs 1 --no-swap")
        assert "against the first drafter" in said and drafter_of(server) == first
        assert load_drafter(re.search(r"It is in (\S+)", said)[1])
        assert {*tmp_path.glob("recording/requests/*")} == recorded
        assert len([*tmp_path.glob("adapted/run/general/*/*/*.safetensors")]) > 30
        saved = server.state()["lilicorr"]["recording"]["saved"]
        answers(server, unseen, record=False)  # The general prompts have filled the small cache.

        with monkeypatch.context() as patch, pytest.raises(LiLiCorrError, match="--admin-api-key"):
            patch.setattr(Client, "check_may_swap", lambda _: None)  # The key changes meanwhile.
            lilicorr(adapt)
        said = lilicorr(f"{adapt} {KEY}")
        assert "Resuming" in said and "<|im_start|>" not in said and "--rollback" in said
        before, after = map(float, re.search(r"(\S+) before, (\S+) after", said).groups())
        second, adapted = drafter_of(server), answers(server, unseen, record=False)
        assert after > before and sum(rounds(adapted)) < 0.9 * sum(rounds(trained))
        window = load_drafter(tmp_path / "adapted")[0].trained_context_length
        assert window == server.state()["lilicorr"]["window"] == 256
        assert tokens(adapted) == tokens(trained) == tokens(untrained)
        assert all(answer["meta_info"]["cached_tokens"] > 8 for answer in adapted)

        said = lilicorr(f"adapt {common}/adapted --epochs 1 --learning-rate 9 {KEY}")
        assert "keeps its old drafter" in said and drafter_of(server) == second
        assert server.state()["lilicorr"]["recording"]["saved"] == saved  # It asked only once.
        said = lilicorr(f"adapt {common}/adapted --rollback {KEY}")
        assert drafter_of(server) == first != second
        rolled_back = tmp_path / "adapted" / "drafters" / second
        assert str(rolled_back) in said
        Client(server.url, admin_api_key="secret").swap(rolled_back)
        assert drafter_of(server) == second
        lilicorr(f"adapt {common}/adapted --rollback {KEY}")
        assert drafter_of(server) == first and load_drafter(rolled_back)
        with pytest.raises(LiLiCorrError, match="no drafter from before a swap"):
            lilicorr(f"adapt {common}/adapted --rollback {KEY}")
    for private in ("adapted", "adapted/model.safetensors", "first/run", "first/run/asked.json"):
        assert not (tmp_path / private).stat().st_mode & 0o077
    assert (tmp_path / "adapted" / "acceptance.png").stat().st_size
    weights = (load_file(tmp_path / x / "model.safetensors") for x in ("first", "adapted"))
    assert next(weights)["norm.weight"].equal(next(weights)["norm.weight"])


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("layout", "flags"),
    [
        (layouts.dflash2, "--dp-size 2"),
        (layouts.dspark, "--tp-size 2"),
    ],
)
def test_published_kinds_adapt_on_several_schedulers(
    layout, flags, launch, models, tokenizer, tmp_path
):
    drafter = layouts.write(tmp_path / "drafter", *layout(*layouts.read(models[1])))
    unseen, env = questions(tokenizer, 1, 12), {"SGLANG_LILICORR_RECORD": tmp_path / "recording"}
    with launch(f"{FLAGS} {flags}", "without_lookup", drafter=drafter, **env) as server:
        before, first = answers(server, unseen, record=False), drafter_of(server)
        answers(server, questions(tokenizer, 2, 60))
        said = lilicorr(f"adapt --server {server.url} --output {tmp_path}/out --epochs 8 {KEY}")
        after = answers(server, unseen, record=False)
        states = local_session().get(f"{server.url}/server_info").json()["internal_states"]
    assert "has the new drafter" in said and tokens(after) == tokens(before)
    assert sum(rounds(after)) < 0.9 * sum(rounds(before))
    served = {state["lilicorr"]["drafter"]["fingerprint"] for state in states}
    assert len(served) == 1 and first not in served
    assert len([*tmp_path.glob("recording/requests/*")]) == 60
    assert load_drafter(tmp_path / "out")[0] == load_drafter(drafter)[0]


@pytest.mark.matrix
def test_the_prompts_that_a_server_writes_are_recorded_whole(launch, tokenizer, tmp_path):
    """Their tokens are first generated, and a generated token that opted out has no states."""
    env = {"SGLANG_LILICORR_RECORD": tmp_path / "recording"}
    (no_prompts := tmp_path / "prompts.jsonl").touch()
    with launch(FLAGS, drafter="untrained", **env) as server:
        budget = {"tokens": 200, "batch_size": 4, "max_new_tokens": 16}
        settings = Settings(server=server.url, output=tmp_path, **budget)
        sender = PromptSender(Client(server.url), tokenizer, Spool(no_prompts, 0), settings)
        sender.run(tmp_path / "progress.json", math.inf, Report(quiet=True))
        server.flush()
        time.sleep(1)
        counts = server.state()["lilicorr"]["recording"]
    assert counts["saved"] >= 8 and counts["incomplete"] == 0


def test_a_server_that_is_absent_or_records_nothing(plain, ours, tmp_path):
    for url, cause in (
        (plain.url, "does not run this version of LILICORR"),
        (ours.url, "SGLANG_LILICORR_RECORD"),
        ("no url", "does not answer"),
    ):
        for command in ("adapt", "train"):
            result = CliRunner().invoke(
                app, [command, "--server", url, "--output", f"{tmp_path}/a"]
            )
            assert cause in str(result.exception)
    replicas = ["--server", "no url", "--server", ours.url]
    result = CliRunner().invoke(app, ["adapt", *replicas, "--output", f"{tmp_path}/a"])
    assert isinstance(result.exception, Unreachable)  # --watch waits for one that may record.
    assert not any(tmp_path.iterdir())


@pytest.mark.matrix
def test_kills_at_random_points_lose_nothing(launch, models, tokenizer, tmp_path):
    rng, env, output = (
        random.Random(0),
        {"SGLANG_LILICORR_RECORD": tmp_path / "r"},
        tmp_path / "out",
    )
    files, kept, said = set(), [], tmp_path / "said"
    seeds = *range(7), *range(99, 106)
    traffic = {prompt_key(ids) for seed in seeds for ids in questions(tokenizer, seed, 200)}

    def ledger():
        path = output / "lilicorr-adapt.json"
        return json.loads(path.read_text()) if path.exists() else {}

    for turn in range(7):
        with ExitStack() as stack:
            server = stack.enter_context(launch(FLAGS, **env))
            answers(server, questions(tokenizer, turn, 40))
            line = f"adapt --server {server.url} --output {output} --watch --minutes 0.05 {KEY}"
            log = stack.enter_context(said.open("w"))
            command = [sys.executable, "-u", "-m", "sglang_lilicorr.cli", *line.split()]
            watcher = subprocess.Popen(command, stdout=log, stderr=log)
            stack.callback(watcher.wait)
            stack.callback(watcher.kill)
            begun = len(ledger().get("rounds", ()))
            while "Read " not in said.read_text():
                assert watcher.poll() is None, said.read_text()
                time.sleep(0.1)
            assert drafter_of(server) == ledger()["kept"][-1]
            stack.callback((pool := ThreadPoolExecutor(1)).shutdown, wait=False)
            pool.submit(answers, server, questions(tokenizer, 99 + turn, 200))
            time.sleep(rng.uniform(0, 10))
            while turn % 3 == 0 and len(ledger()["rounds"]) == begun:
                assert watcher.poll() is None, said.read_text()
                time.sleep(0.1)
            assert watcher.poll() is None, said.read_text()
        earlier, files = files, {*(tmp_path / "r").glob("*/*.safetensors")}
        # Only the answers to general prompts leave the recording.
        assert not {Name.parse(path.name).key for path in earlier - files} & traffic
        assert all(map(load_file, files)) and {*kept} <= {*(kept := ledger()["known"])}
        assert load_file(output / "model.safetensors")
    assert len(kept) > 1


@pytest.mark.matrix
@pytest.mark.parametrize("lacks", ["a chat template", "a tokenizer"])
def test_general_text_comes_from_a_server_that_lacks(lacks, launch, models, tokenizer, tmp_path):
    text = next(general_prompts(is_held_out=True))
    flags, wanted = "--skip-tokenizer-init", agent.prompt(tokenizer, text)
    if lacks == "a chat template":
        shutil.copytree(models[0], tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
        flags, wanted = f"--tokenizer-path {tmp_path / 'base'}", tokenizer.encode(text)
    with launch(f"{FLAGS} {flags}", SGLANG_LILICORR_RECORD=tmp_path / "recording") as server:
        client = Client(server.url)
        asker = general.GeneralAsker(client, client.server_info(), None, Report(quiet=True))
        held_out = asker.gather(tmp_path / "general", traffic_requests=0).held_out
    assert wanted in [entry.read().tokens[: entry.start].tolist() for entry in held_out]
    assert not any(tmp_path.glob("recording/requests/*"))
