import pytest
import torch

from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.checkpoint.rotation import Fitted
from sglang_lilicorr.diagnosis.offline import OfflineDrafter
from sglang_lilicorr.diagnosis.texts import QUESTIONS, generate_texts
from sglang_lilicorr.hf_target.model import Target


@pytest.fixture(scope="package")
def target(smollm):
    return Target.load(smollm, torch.device("cpu"))


@pytest.fixture(scope="package")
def texts(target):
    """What `lilicorr check` measures on, with the output of every layer."""
    prompts = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return generate_texts(target, prompts, range(len(target.layers)), 64)


@pytest.fixture(
    scope="package", params=["trained_drafter", pytest.param("starter", marks=pytest.mark.matrix)]
)
def source(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="package")
def drafts(target, texts):
    """A drafter's lattices along one answer."""

    def of(path):
        drafter = OfflineDrafter(Fitted(*load_drafter(path), None), target)
        return drafter.draft(texts[0], every=2).lattice

    return of
