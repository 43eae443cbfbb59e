"""Watches a step as a GPU would run it: its launches, and where the host would have to wait."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from harness.servers.device import ON_GPU
from sglang_lilicorr.cpu.recorder import needs_the_host
from sglang_lilicorr.kernels.launch import LaunchObserver


class Step(LaunchObserver):
    """On a CPU, tensors count as the device's unless they stem from lists or host lengths."""

    def __init__(self, host_tensors):
        super().__init__()
        self.host = [tensor for tensor in host_tensors if tensor is not None]
        self.launches = []
        self.syncs = []

    def on_host(self, tensor):
        if ON_GPU:
            return not tensor.is_cuda
        address = tensor.untyped_storage().data_ptr()
        return any(address == known.untyped_storage().data_ptr() for known in self.host)

    def launched(self, target, args, kwargs, result):
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        if not isinstance(target, torch._ops.OpOverload):
            self.launches.append(target.__name__)
        elif inputs and all(map(self.on_host, inputs)):
            self.host += [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        elif needs_the_host(target, args) or (
            target is torch.ops.aten.copy_.default and self.on_host(args[0])
        ):
            self.syncs.append(str(target))
        elif not target.is_view and "empty" not in str(target):
            self.launches.append(str(target))


class Transfers(TorchFunctionMode):
    """The copies between host and device, which have no operator on a CPU."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, step = kwargs or {}, self.step
        is_move = func is torch.Tensor.to and len(args) > 1
        fetches = is_move and args[1] == "cpu" and not kwargs.get("non_blocking")
        exports = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu)
        if (fetches or func in exports) and not step.on_host(args[0]):
            step.syncs.append(func.__name__)
        result = func(*args, **kwargs)
        if func is torch.tensor and "device" in kwargs:
            step.syncs.append("a copy from pageable memory")
        elif func is torch.tensor:
            step.host.append(result)
        elif is_move and isinstance(args[1], torch.device) and step.on_host(result):
            result = result.clone()
            step.host.pop()
        return result
