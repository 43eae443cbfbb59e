import pytest
import torch

from tests.training.tiny import save_target, tiny_target


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny tensors gain nothing from threads, and results then equal a subprocess's exactly."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    return save_target(tiny_target(), tmp_path_factory.mktemp("target"))
