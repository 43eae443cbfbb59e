"""Large tensors on the meta device, and a count of the bytes that are alive."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_FACTORIES = {
    getattr(_aten, prefix + name)
    for prefix in ("", "new_")
    for name in ("empty", "zeros", "ones", "full")
}
_LARGE = 1 << 18


class OnMeta(TorchDispatchMode):
    """Small tensors stay real, so that code which reads them runs as it is."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    @property
    def alive(self):
        return sum(self.sizes.values())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket in _FACTORIES:
            result = op(*args, **kwargs | {"device": torch.device("meta")})
            if result.nbytes < _LARGE:
                result = op(*args, **kwargs | {"device": torch.device("cpu")})
        elif any(torch.is_tensor(x) and x.is_meta for x in tree_leaves((args, kwargs))):
            own = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
            result = op(*own[0], **own[1])
            result = args[0] if op._schema.is_mutable else result
        else:
            result = op(*args, **kwargs)
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if tensor.is_meta and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
                self.peak = max(self.peak, self.alive)
        return result
