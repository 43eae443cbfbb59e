"""`lilicorr train --server`: a new drafter, on answers that the server writes and records."""

from __future__ import annotations

import shlex
import time
from pathlib import Path

import torch

from sglang_lilicorr.checkpoint.identity import fingerprint
from sglang_lilicorr.checkpoint.rotation import fit_to
from sglang_lilicorr.data import chat
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.geometry import UNTRAINED
from sglang_lilicorr.training.drafter import Drafter, is_frozen
from sglang_lilicorr.training.folder import RunFolder
from sglang_lilicorr.training.initialise import initialise
from sglang_lilicorr.training.online.asking import Asked, Asker
from sglang_lilicorr.training.online.client import Client
from sglang_lilicorr.training.online.recorded import Recording
from sglang_lilicorr.training.online.served import beside_a_server, drafter_of, ends_of, files_of
from sglang_lilicorr.training.report import Report
from sglang_lilicorr.training.run import fit, say_how_to_serve, show_first_prompt, spool_prompts
from sglang_lilicorr.training.settings import Settings
from sglang_lilicorr.training.shards import Cost
from sglang_lilicorr.training.spool import Spool
from sglang_lilicorr.training.state import History

_LAST_WRITES = 1.0
"""Seconds. The server writes a request after it has answered it."""


def train(settings: Settings, client: Client, report: Report) -> History:
    served, folder = client.served(), RunFolder(settings.output)
    recording = Recording(served.recording(), report.say)
    if Path(served.drafter.path).name == UNTRAINED:
        client.check_may_swap()
    with folder.claimed(), beside_a_server():
        spool_prompts(settings, folder, report)
        report.doing("Loading the tokenizer, and the target's embedding and LM head")
        files, (config, tensors) = files_of(served, settings.model_path), drafter_of(served)
        if fit_to(files, config, tensors).rotation is not None:
            raise LiLiCorrError(
                "The server's target is rotated. Train on the model from before the rotation; "
                "that drafter serves both."
            )
        ends = ends_of(served, files, config)
        folder.bind_models(config, fingerprint({"lm_head": ends.lm_head.bfloat16()}))
        path = settings.model_path or served.tokenizer_path
        tokenizer = chat.load_tokenizer(path, settings.trust_remote_code)
        spool = Spool(folder.spool, settings.seed)
        show_first_prompt(spool, tokenizer, report)

        if not folder.state.exists():
            row = 1.1 * config.hidden_size * len(config.target_layer_ids) + 100
            Asker(client, tokenizer, spool, settings).run(
                folder.asked, served.recordings[0].cap / row, report
            )
            time.sleep(_LAST_WRITES)
        asked = Asked.read(folder.asked)
        report.say(f"The server has written {asked.tokens:,} answer tokens.")
        if asked.refused:
            report.say(f"{asked.refused:,} prompts were left out. The first: {asked.refusal}")
        for loss in client.served().losses():
            report.say(f"Since the server began, {loss}")
        report.doing("Preparing the drafter")
        entries, held_out = recording.split(folder.work / "held-out")

        torch.manual_seed(settings.seed)
        drafter = Drafter(config, ends, {n: t for n, t in tensors.items() if is_frozen(n)})
        initialise(drafter, ends, entries[:: len(entries) // 64 + 1], fresh=True)
        data = Cost(asked.tokens, asked.seconds)
        history = fit(drafter, (entries, held_out), data, settings, report, was_trained=False)
        say_how_to_serve(served.model_path, folder, report)
        if Path(client.served().drafter.path).name == UNTRAINED:
            report.doing("Swapping the drafter in")
            client.swap(folder.path)
            command = shlex.join(["lilicorr", "adapt", "--server", client.url, "--output", "DIR"])
            report.say(f"The running server has it already. To let it go on learning: {command}")
    return history
