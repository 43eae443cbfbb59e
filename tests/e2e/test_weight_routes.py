"""Weight updates that need a server of their own: other routes, ranks and ways to start."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from harness.models import tiny
from harness.oracles import reference
from harness.servers.server import quiet_port
from harness.stand_ins.weight_updates import from_disk, from_ipc, from_tensor, session

pytestmark = pytest.mark.matrix

FLAGS = (
    "--speculative-algorithm LILICORR --speculative-num-draft-tokens 8 --dtype float32 "
    "--skip-tokenizer-init --skip-server-warmup --disable-decode-cuda-graph "
    "--max-total-tokens 1024 --speculative-draft-model-path"
)
PROMPT = [*range(10, 21)]
DOMINO = tiny.KINDS["Domino"]


@pytest.fixture
def folders(tmp_path):
    """The LM head is tied, and a second rank's share of it would be all padding."""
    model = tiny.save_target("qwen2", tmp_path / "target", unpadded_vocab_size=100)
    drafter = tiny.save_drafter(tmp_path / "drafter", DOMINO, architectures=["DominoDraftModel"])
    return tmp_path / "target", drafter, reference.greedy(model, PROMPT, 8).answer


def answer(server):
    return server.generate(PROMPT, 8)["output_ids"]


def test_two_ranks_swap_a_domino_drafter_and_keep_the_target(zygote, folders, tmp_path):
    target, drafter, right = folders
    new = shutil.copytree(drafter, tmp_path / "new")
    launch = "--model-path", target, "--tp-size 2", FLAGS, drafter
    with zygote.serve(*launch, probes=["steps"], env={"SGLANG_LILICORR_LOOKUP": 0}) as server:
        with server.recording("steps") as steps:
            assert answer(server) == right
        assert max(max(step["tokens"][1:]) for step in steps) < 100
        assert from_disk(server, new).json()["message"] == f"The drafter is now {new}."
        (new / "config.json").unlink()
        assert from_disk(server, new).status_code == 400
        assert from_tensor(server, tiny.random_tensors(DOMINO), ranks=2).status_code == 400
        assert answer(server) == right
        weights = load_file(target / "model.safetensors")
        assert from_tensor(server, {name: -t for name, t in weights.items()}, ranks=2).ok
        assert answer(server) != right
        assert from_disk(server, target).ok
        assert answer(server) == right


def test_a_server_without_a_checkpoint_on_every_route(zygote, folders, tmp_path):
    from sglang.srt.utils import init_custom_process_group

    target, drafter, right = folders
    (empty := tmp_path / "empty").mkdir()
    shutil.copy(target / "config.json", empty)
    weights, foreign = load_file(target / "model.safetensors"), tiny.random_tensors(DOMINO)
    negated = {name: -tensor for name, tensor in weights.items()}
    probes = ["harness.stand_ins.weight_updates:checkpoint_engine"]
    launch = "--model-path", empty, "--load-format dummy", FLAGS, drafter
    with zygote.serve(*launch, probes=probes) as server, ThreadPoolExecutor(1) as pool:
        assert "load format 'dummy'" in from_disk(server, target).text
        assert from_disk(server, target, load_format="auto").ok
        assert answer(server) == right

        assert from_ipc(server, foreign, negated).status_code == 400
        assert answer(server) == right
        assert from_ipc(server, negated).ok
        assert answer(server) != right

        port = quiet_port()
        place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1}
        named = {"world_size": 2, "group_name": "trainer", "backend": "gloo"}
        joined = pool.submit(server.post, "/init_weights_update_group", **place, **named)
        group = init_custom_process_group(init_method=f"tcp://127.0.0.1:{port}", rank=0, **named)
        assert joined.result().ok

        def broadcast(tensors):
            with session(server):
                reply = pool.submit(
                    server.post,
                    "/update_weights_from_distributed",
                    names=list(tensors),
                    dtypes=["float32"] * len(tensors),
                    shapes=[list(tensor.shape) for tensor in tensors.values()],
                    group_name="trainer",
                )
                for tensor in tensors.values():
                    group.broadcast(tensor, 0).wait()
                return reply.result()

        assert broadcast(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}).ok
        assert "named as a drafter's" in broadcast(foreign).text
        assert answer(server) == right
