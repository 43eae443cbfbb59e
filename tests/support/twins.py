"""The drafting kernels against their twins, on a GPU or under the interpreter. Torch alone."""

from itertools import product

import torch
from torch.testing import assert_close

from benchmarks.rig import STAGES, TWINS
from sglang_lilicorr.drafting import accept, layout, lookup, tree
from sglang_lilicorr.drafting.lattice import Lattice
from sglang_lilicorr.kernels.top_k import top_k
from tests.support.logit_cases import awkward_logits


def check_top_k(result, logits):
    """Ties go to the lowest token."""
    values, tokens = logits.double().sort(descending=True, stable=True)
    k = result.tokens.shape[1]
    assert torch.equal(result.tokens, tokens[:, :k])
    assert_close(result.logits.double().clamp(min=-1e29), values[:, :k].clamp(min=-1e29))
    expected = values.logsumexp(1, keepdim=True)
    assert_close(result.log_partition.double(), expected, atol=1e-4, rtol=1e-6)


def path_scores(grown, lattice):
    """Trees may order equally likely nodes differently."""
    scores = []
    for tokens, parents, depths, _, candidates, steps in zip(
        *(part.tolist() for part in (*grown, *lattice)), strict=True
    ):
        ranks, own = [0], [0.0]
        for token, parent, depth in list(zip(tokens, parents, depths, strict=True))[1:]:
            assert depth == depths[parent] + 1
            row = steps[depth - 1][ranks[parent]]
            equals = [j for j, candidate in enumerate(candidates[depth - 1]) if candidate == token]
            ranks.append(max(equals, key=row.__getitem__))
            own.append(own[parent] + min(row[ranks[-1]], 0.0))
        assert len(set(zip(parents[1:], tokens[1:], strict=True))) == len(tokens) - 1
        scores.append(own)
    return torch.tensor(scores)


def check_tree(grown, twin, lattice):
    assert_close(path_scores(grown, lattice), path_scores(twin, lattice))
    assert torch.equal(grown.tokens[:, 0], twin.tokens[:, 0])
    assert torch.equal(grown.ancestors, tree.ancestors_of(grown.parents, grown.parents.shape[1]))


def check_rig(rig):
    """Each stage's result, against its twin's on the same inputs."""
    for stage in STAGES:
        ours, twin = getattr(rig.state, stage), rig.result(stage, TWINS)
        if stage == "top_k":
            check_top_k(ours, rig.inputs.logits)
        elif stage == "grow":
            check_tree(ours, twin, rig.state.graft)
        else:
            slack = 0.1 if stage == "head" else 1e-3  # The head computes in 16 bits.
            for part, expected in zip(ours, twin, strict=True):
                assert_close(part, expected, atol=slack, rtol=0, msg=lambda m, s=stage: f"{s}: {m}")


def check_awkward_cases(device):
    torch.manual_seed(0)
    for vocab, k in ((11, 8), (256, 1), (4097, 3), (9000, 8)):
        logits = awkward_logits(vocab, 5).to(device)
        strided = torch.nn.functional.pad(logits, (0, 5), value=1e4)[:, :vocab]
        check_top_k(top_k(strided, k), logits)
    with torch.device(device):
        assert top_k(torch.full((1, 600), torch.nan), 4).tokens.tolist() == [[0, 1, 2, 3]]
        _check_lookup()
        _check_trees()


def _check_lookup():
    """No match, a first token, a match longer than the cap, and a context of many tiles."""
    texts = [torch.arange(30), torch.tensor([7]), torch.arange(70) % 5, torch.randint(3, (4300,))]
    slot_tokens = torch.cat([torch.nn.functional.pad(t, (0, 4400 - len(t))) for t in texts])
    table, lengths = torch.arange(4 * 4400).view(4, -1).int(), torch.tensor([29, 0, 69, 4299])
    context = slot_tokens, table, torch.arange(4), lengths, 6
    match = lookup.find(*context)
    assert all(map(torch.equal, match, lookup.find_torch(*context)))
    for steps in (torch.randn(4, 3, 3, 3).log_softmax(-1), torch.full((4, 3, 3, 3), torch.nan)):
        lattice = Lattice(torch.arange(3).expand(4, 3, -1), steps)
        assert_close(lookup.graft(lattice, match), lookup.graft_torch(lattice, match))


def _check_trees():
    seeds, lengths = torch.tensor([9, 9]), torch.tensor([1500, 3])
    for (fanout, width), sharpness in product(((1, 5), (2, 7), (3, 20)), (1, 1000)):
        steps = (torch.randn(2, 4, 3, 3) * sharpness).log_softmax(-1)
        lattice = Lattice(torch.arange(3).expand(2, 4, -1), steps)
        grown = tree.grow(seeds, lattice, width, fanout)
        check_tree(grown, tree.grow_torch(seeds, lattice, width, fanout), lattice)
        for some, slack in ((1, 0), (3, 40), (width, 0)):
            place = grown, some, lengths, 1503 + slack
            assert_close(layout.lay_out(*place), layout.lay_out_torch(*place))
            picks, slots = torch.randint(3, (2, some)).int(), torch.randperm(2 * some).view(2, -1)
            for one in (grown, grown._replace(tokens=grown.tokens % 2)):  # Equal siblings.
                drawn = one, picks, slots, lengths
                assert_close(accept.accept(*drawn), accept.accept_torch(*drawn))
