"""Probes for the servers of `agent_model`. Name one as `harness.probes.agents:NAME`."""

import asyncio
import random
from pathlib import Path

from harness.probes.seams import around, note
from sglang_lilicorr.speculative.drafter import Drafter
from sglang_lilicorr.width import profile
from sglang_lilicorr.width.policy import WidthPolicy


def random_widths(folder):
    """Each step takes a random width, or one of those that the file `widths` lists.

    A third of the steps keep the width before, so pauses come in stretches too.
    `recording("widths")` gets each step's width.
    """
    rng, last = random.Random(0), [None]
    profile.SECONDS = 1.0

    def hook(original, policy, load):
        original(policy, load)
        widths = policy.widths
        if (path := Path(folder, "widths")).exists():
            widths = [width for width in widths if str(width) in path.read_text().split(",")]
        if last[0] not in widths or rng.random() > 1 / 3:
            last[0] = rng.choice(widths)
        if (path := Path(folder, "widths.jsonl")).exists():
            with path.open("a") as file:
                print(last[0], file=file)
        return last[0]

    around(WidthPolicy.choose, hook)


def noises(folder):
    """`recording("noises")` gets a lone request's drafted noise, and the keys of its draws."""
    from sglang_lilicorr.host.sampling.seeds import draw_rows

    def draft(original, drafter, batch, width):
        _, edges = result = original(drafter, batch, width)
        if edges is not None and Path(folder, "noises.jsonl").exists():
            note(
                folder,
                "noises",
                {"tokens": edges.tokens[0].tolist(), "noise": edges.noise[0].tolist()},
            )
        return result

    def draw(original, stock, probs, info, positions, is_unfiltered):
        if Path(folder, "noises.jsonl").exists():
            ((_, seed), *_), *_ = info.lilicorr_seeds.values()
            note(folder, "noises", {"seed": seed, "position": int(positions[0])})
        return original(stock, probs, info, positions, is_unfiltered)

    around(Drafter.propose, draft)
    around(draw_rows, draw)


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


def failing_profile(_folder):
    """The start-up profile fails at its third step."""

    def hook(original, time_step, *args):
        steps = iter([time_step, time_step])
        return original(lambda load, width: next(steps)(load, width), *args)

    around(profile.profile, hook)
