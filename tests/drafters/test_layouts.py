"""A trained drafter gives the same drafts, whichever tool saved it."""

import gguf
import pytest
import torch

from harness.models import layouts, retargeted
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.checkpoint.rotation import Fitted, fit_to
from sglang_lilicorr.checkpoint.target_files import TargetFiles
from sglang_lilicorr.diagnosis.offline import OfflineDrafter
from sglang_lilicorr.diagnosis.texts import Text
from sglang_lilicorr.envs import UNROTATED_MODEL
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.model import Target

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected(source, drafts):
    return drafts(source)


@pytest.fixture
def rewritten(source, tmp_path):
    def by(*steps):
        files = layouts.read(source)
        for step in steps:
            files = step(*files)
        return layouts.write(tmp_path / "drafter", *files)

    return by


def agreement(found, expected):
    """Of the argmax drafts, in the three slots that are sure enough to have a clear best."""
    return (found.tokens == expected.tokens)[:, :3, 0].float().mean().item()


@pytest.mark.parametrize(
    "layout", ["vllm", "model_optimizer", "speculators", "interleaved", "scaled_values"]
)
def test_the_same_lattice(layout, rewritten, drafts, expected):
    torch.testing.assert_close(drafts(rewritten(getattr(layouts, layout))), expected)


@pytest.mark.parametrize(("layout", "least"), [("fp8", 0.9), ("nvfp4", 0.7)])
def test_close_drafts_where_quantised(layout, least, rewritten, drafts, expected):
    found = drafts(rewritten(getattr(layouts, layout)))
    assert agreement(found, expected) > least
    assert not torch.equal(found.log_probs, expected.log_probs)


@pytest.mark.parametrize("as_speculators", [False, True])
@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark"])
def test_the_same_argmax_without_the_head(kind, as_speculators, rewritten, drafts, expected):
    again = [lambda *files: layouts.speculators(*files, kind)] * as_speculators
    folder = rewritten(getattr(layouts, kind), *again)
    assert load_drafter(folder)[0].kind.lower() == kind
    assert torch.equal(drafts(folder).tokens[..., 0], expected.tokens[..., 0])


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_a_reduced_vocabulary(kind, rewritten, drafts, expected, target):
    kept, lm_head = expected.tokens.unique().flip(0), target.model.lm_head.weight
    folder = rewritten(
        getattr(layouts, kind),
        lambda *files: layouts.reduced(*files, lm_head, kept),
        lambda *files: layouts.speculators(*files, kind),
    )
    assert torch.equal(drafts(folder).tokens[..., 0], expected.tokens[..., 0])


@pytest.mark.parametrize(
    ("kind", "least"), [("F32", 1), ("BF16", 1), ("Q8_0", 0.95), ("Q4_0", 0.7)]
)
def test_gguf(kind, least, source, drafts, expected, tmp_path):
    files = layouts.dflash(*layouts.read(source))
    file = layouts.write_gguf(tmp_path / "d.gguf", *files, gguf.GGMLQuantizationType[kind])
    assert agreement(drafts(file), expected) >= least
    assert load_drafter(tmp_path)[0] == load_drafter(file)[0]


def test_its_own_tables_and_mask_vector(rewritten, drafts, expected, target, source):
    mask, table = load_drafter(source)[0].mask_token_id, target.model.lm_head.weight
    before = table.clone()

    def with_tables(raw, tensors):
        raw["dflash_config"] |= {"mask_token_id": 49_000, "input_embedding_scale": 4}
        own = {"embed_tokens.weight": table / 4, "lm_head.weight": table / 2}
        return raw | {"output_multiplier": 2}, tensors | own

    folder = rewritten(with_tables)
    assert agreement(drafts(folder), expected) < 0.9
    vector = {"mask_token_id": 49_000, "embedding": table[mask] / 4}
    torch.save(vector, folder / "mask_embedding.pt")
    torch.testing.assert_close(drafts(folder), expected)
    assert torch.equal(table, before)


@pytest.fixture(scope="module")
def folder(smollm, tmp_path_factory):
    return retargeted.rotated(smollm, tmp_path_factory.mktemp("rotated") / "target")


class TestUnderARotatedTarget:
    def test_the_same_lattice(self, folder, source, texts, target):
        def lattice(model, fitted):
            # The stored streams have 16 bits, which would reorder near ties, so both are made anew.
            aux_layers, (tokens, start, _) = fitted.config.target_layer_ids, texts[0]
            streams = model.forward(tokens[None], aux_layers)[1][0].chunk(len(aux_layers), dim=-1)
            text = Text(tokens, start, dict(zip(aux_layers, streams, strict=True)))
            return OfflineDrafter(fitted, model).draft(text, every=2).lattice

        rotated = Target.load(str(folder), torch.device("cpu"))
        found = lattice(rotated, fit_to(TargetFiles(str(folder)), *load_drafter(source)))
        expected = lattice(target, Fitted(*load_drafter(source), None))
        assert torch.equal(found.tokens[..., 0], expected.tokens[..., 0])
        assert (found.log_probs - expected.log_probs).abs().median() < 0.01

    def test_an_untied_head_must_be_named(self, folder, source, smollm, tmp_path, monkeypatch):
        embedding = layouts.read(folder)[1]["model.embed_tokens.weight"]
        tables = {"model.embed_tokens.weight": embedding, "lm_head.weight": embedding.flip(0)}
        layouts.write(tmp_path, {}, tables)
        for name in ("optional", "quant_model_description.json"):
            (tmp_path / name).symlink_to(folder / name)
        with pytest.raises(LiLiCorrError, match=UNROTATED_MODEL.name):
            fit_to(TargetFiles(str(tmp_path)), *load_drafter(source))
        monkeypatch.setenv(UNROTATED_MODEL.name, smollm)
        fitted = fit_to(TargetFiles(str(tmp_path)), *load_drafter(source))
        original = TargetFiles(smollm).tensor("embed_tokens.weight")
        assert torch.equal(fitted.tensors["lm_head.weight"], original)
