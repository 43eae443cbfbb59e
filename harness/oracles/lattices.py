"""A server's lattices against those of plain torch and transformers."""

import torch

from sglang_lilicorr.checkpoint.fit import count_tokens, without_padding
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.checkpoint.rotation import Fitted
from sglang_lilicorr.diagnosis.offline import OfflineDrafter
from sglang_lilicorr.diagnosis.texts import Text
from sglang_lilicorr.tree.lattice import Lattice, from_scores


def offline_lattices(folder, target, case):
    config, tensors = without_padding(*load_drafter(folder), count_tokens(target.config))
    tokens, aux_layers = torch.tensor(case.prompt + case.answer), config.target_layer_ids
    streams = target.forward(tokens[None], aux_layers)[1][0].chunk(len(aux_layers), dim=-1)
    text = Text(tokens, len(case.prompt), dict(zip(aux_layers, streams, strict=True)))
    lattice = OfflineDrafter(Fitted(config, tensors, None), target).draft(text).lattice
    return lambda anchor: Lattice(*(part[None, anchor - text.start] for part in lattice))


def assert_served(server, case, expected):
    """`expected` gives the lattice after a position. The server has both probes, and no graphs."""
    with server.recording("steps") as steps, server.recording("lattices") as lattices:
        assert server.generate(case.prompt, 16)["output_ids"] == case.answer[:16]
    anchor = len(case.prompt)
    assert len(steps) > 2
    for step, (candidates, log_probs) in zip(steps, lattices, strict=True):
        tokens, wanted = expected(anchor)
        assert candidates == tokens[0].tolist()
        torch.testing.assert_close(torch.tensor(log_probs), wanted[0], atol=2e-3, rtol=0)
        anchor += len(step["path"])
    return steps


@torch.no_grad()
def training_lattice(drafter, target, tokens, anchor):
    """The lattice [1, S, K] of the block that starts at `tokens[anchor]`, as training sees it."""
    ids = torch.tensor(tokens, device=target.device)
    _, aux_hidden, _ = target.forward(ids[None], drafter.config.target_layer_ids)
    at = torch.tensor([anchor], device=target.device)
    draft = drafter([drafter.context(aux_hidden[0])], [at], ids[at], drafter.config.num_slots)
    return from_scores(draft.tokens, draft.marginals, draft.scores)
