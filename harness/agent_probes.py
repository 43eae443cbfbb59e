"""Probes for the servers of `agent_model`. Name one as `harness.agent_probes:NAME`."""

import asyncio
import random
from pathlib import Path

from harness.seams import around
from sglang_lilicorr.drafting.width import WidthPolicy


def random_modes(folder):
    """Each step takes a random mode, or one of the widths that the file `widths` lists.

    A third of the steps keep the mode before, so pauses come in stretches too.
    `recording("widths")` gets each step's width.
    """
    rng, last = random.Random(0), [None]

    def hook(original, policy, requests, may_sample):
        original(policy, requests, may_sample)
        modes = [mode for mode in policy.modes if may_sample or not mode.sampled]
        if (path := Path(folder, "widths")).exists():
            modes = [mode for mode in modes if str(mode) in path.read_text().split(",")]
        if last[0] not in modes or rng.random() > 1 / 3:
            last[0] = rng.choice(modes)
        if (path := Path(folder, "widths.jsonl")).exists():
            with path.open("a") as file:
                print(last[0].width, file=file)
        return last[0]

    around(WidthPolicy.choose, hook)


def attentive_reader(_folder):
    """For a plain server: its routes read each token before the next arrives.

    They do so behind any real model. Behind a tiny one they fall behind, SGLang merges the tokens,
    and its parsers lose text at random.
    """
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    async def hook(original, manager, output):
        states = [manager.rid_to_state.get(rid) for rid in output.rids]
        for _ in range(200):  # A route whose client has left never reads.
            if not any(state and state.out_list for state in states):
                break
            await asyncio.sleep(0)
        await original(manager, output)

    around(TokenizerManager._handle_batch_output, hook)
