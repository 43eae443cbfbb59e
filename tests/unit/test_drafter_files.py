"""Where a drafter comes from, and files that are damaged or hostile."""

import time
from pathlib import Path

import pytest
import torch

from harness.models import layouts, tiny
from sglang_lilicorr.checkpoint import locate
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.errors import LiLiCorrError

CONFIG = tiny.drafter_config()
VECTOR = torch.arange(64.0)


@pytest.fixture
def folder(tmp_path):
    return tiny.save_drafter(tmp_path / "drafter", CONFIG)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_by_one_of_its_files(name, folder):
    assert load_drafter(folder / name)[0] == CONFIG


def test_a_hub_id_brings_the_mask_vector(folder, tmp_path, monkeypatch):
    torch.save({"mask_token_id": 3, "embedding": VECTOR}, folder / "mask_embedding.pt")

    def download(_id, revision, allow_patterns):
        (tmp_path / revision).mkdir()
        for file in (file for pattern in allow_patterns for file in folder.glob(pattern)):
            (tmp_path / revision / file.name).symlink_to(file)
        return tmp_path / revision

    monkeypatch.setattr(locate.HubModel, "refuses_listing", lambda _: False)
    monkeypatch.setattr(locate, "snapshot_download", download)
    assert torch.equal(load_drafter("owner/name", "v2")[1]["mask_embedding"], VECTOR)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"mask_token_id": 4, "embedding": VECTOR}, "for the mask token 4"),
        ({"mask_token_id": 3, "embedding": VECTOR[1:]}, r"mask_embedding has shape \[63\]"),
        ({"embedding": VECTOR}, "must hold `embedding` and `mask_token_id`"),
    ],
)
def test_a_mask_vector_that_does_not_fit(saved, message, folder):
    torch.save(saved, folder / "mask_embedding.pt")
    with pytest.raises(LiLiCorrError, match=message):
        load_drafter(folder)


@pytest.mark.parametrize("name", ["mask_embedding.pt", "pytorch_model.bin"])
def test_no_pickle_is_executed(name, folder, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"mask_token_id": 3, "embedding": Touches()}, folder / name)
    with pytest.raises(LiLiCorrError, match=r"Nothing in it was run|never opened"):
        load_drafter(folder if name.endswith(".pt") else folder / name)
    assert not (tmp_path / "ran").exists()
    torch.load(folder / name, weights_only=False)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept", [0, 0.0001, 0.002, 0.5, 0.999])
@pytest.mark.parametrize("is_gguf", [False, True])
def test_a_truncated_file(is_gguf, kept, folder, tmp_path):
    file = folder / "model.safetensors"
    if is_gguf:
        file = layouts.write_gguf(tmp_path / "d.gguf", *layouts.dflash(*layouts.read(folder)))
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(LiLiCorrError, match=f"{file.name}.*Download it again"):
        load_drafter(file)


@pytest.mark.parametrize(
    "d2t",
    [torch.full((100,), 200), torch.full((100,), -1), -torch.arange(100), torch.zeros(100)],
    ids=["too high", "negative", "twice", "floats"],
)
def test_a_bad_d2t(d2t, tmp_path):
    config = tiny.KINDS["reduced DSpark"]
    tiny.save_drafter(tmp_path, config, tiny.random_tensors(config) | {"d2t": d2t})
    with pytest.raises(LiLiCorrError, match="d2t must give each draft token its own"):
        load_drafter(tmp_path)


@pytest.mark.parametrize("size", [2**24, 10**12, 1e300])
@pytest.mark.parametrize("key", ["hidden_size", "num_hidden_layers", "block_size", "head_dim"])
def test_an_absurd_size_is_refused_at_once(key, size, tmp_path):
    tiny.save_drafter(tmp_path, CONFIG, **{key: size})
    start = time.process_time()
    with pytest.raises(LiLiCorrError, match=f"`{key}`|has shape"):
        load_drafter(tmp_path)
    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    ("suffix", "shape"), [("_scale", ()), ("_scale", (64, 1)), ("_scale_inv", (2, 4))]
)
def test_fp8_scales_for_a_tensor_a_row_or_a_block(suffix, shape, tmp_path):
    tensors, scale = tiny.random_tensors(CONFIG), torch.rand(shape) + 1
    codes = tensors["fc.weight"] = tensors["fc.weight"].to(torch.float8_e4m3fn)
    tensors[f"fc.weight{suffix}"] = scale
    tiny.save_drafter(
        tmp_path, CONFIG, tensors, quantization_config={"weight_block_size": [32] * 2}
    )
    spread = scale.kron(torch.ones(32, 32)) if shape == (2, 4) else scale
    torch.testing.assert_close(load_drafter(tmp_path)[1]["fc.weight"], codes.float() * spread)
