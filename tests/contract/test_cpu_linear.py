import torch
from sglang.srt.layers.linear import ReplicatedLinear

from sglang_lilicorr.cpu.recorder import record
from sglang_lilicorr.host.adapters.cpu.linear import PackedMethod, pack_linears


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = ReplicatedLinear(32, 48, bias=False)

    def load_weights(self, weight):
        self.layer.weight.data.copy_(weight)


@torch.no_grad()
def test_a_weight_update_reaches_packed_weights_and_captured_graphs():
    torch.manual_seed(0)
    model, x, (old, new) = Model(), torch.randn(5, 32), torch.randn(2, 48, 32)
    model.load_weights(old)
    pack_linears(model)
    assert isinstance(model.layer.quant_method, PackedMethod)
    output = torch.empty(5, 48)
    replay = record(lambda: [output.copy_(model.layer(x)[0])])
    torch.testing.assert_close(output, x @ old.T)
    model.load_weights(new)
    replay()
    torch.testing.assert_close(output, x @ new.T)
