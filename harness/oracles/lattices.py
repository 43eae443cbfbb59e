"""A server's lattices against those of plain torch and transformers."""

import torch

from sglang_lilicorr.checkpoint.fit import count_tokens, without_padding
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.checkpoint.rotation import Fitted
from sglang_lilicorr.diagnosis.offline import OfflineDrafter
from sglang_lilicorr.diagnosis.texts import Text
from sglang_lilicorr.tree.lattice import Lattice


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
