"""Weight updates as a trainer sends them, and a stand-in for checkpoint-engine's GPU transport."""

import base64
import pickle
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import torch


def from_disk(server, folder, **options):
    return server.post("/update_weights_from_disk", model_path=str(folder), **options)


@contextmanager
def session(server):
    assert server.post("/begin_weight_update").ok
    try:
        yield
    finally:
        assert server.post("/end_weight_update").ok


def from_tensor(server, tensors, load_format=None, ranks=1):
    payload = list(tensors.items())
    if load_format == "flattened_bucket":
        from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

        bucket = FlattenedTensorBucket(named_tensors=payload)
        payload = {
            "flattened_tensor": bucket.get_flattened_tensor(),
            "metadata": bucket.get_metadata(),
        }
    serialized = [base64.b64encode(pickle.dumps(payload)).decode()] * ranks
    with session(server):
        return server.post(
            "/update_weights_from_tensor",
            serialized_named_tensors=serialized,
            load_format=load_format,
        )


def from_ipc(server, *buckets):
    """The server needs the probe `checkpoint_engine`."""
    torch.save(buckets, path := server.folder / "buckets.pt")
    return server.post("/update_weights_from_ipc", zmq_handles={"GPU-0": str(path)})


def checkpoint_engine(_folder):
    """The buckets come from a file. As in the real package, an error does not end the loop."""

    def update_weights_from_ipc(_context, handle, *, device_id, run, post_hook):
        for bucket in torch.load(handle):
            try:
                run(list(bucket.items()))
            except Exception as error:
                print("For the parameter server:", error)
        post_hook()

    worker = SimpleNamespace(update_weights_from_ipc=update_weights_from_ipc)
    sys.modules |= {"checkpoint_engine": SimpleNamespace(), "checkpoint_engine.worker": worker}
    from sglang.srt.checkpoint_engine import checkpoint_engine_worker

    extension = checkpoint_engine_worker.SGLangCheckpointEngineWorkerExtensionImpl
    extension.get_device_uuid = lambda _: "GPU-0"
    extension.get_device_id = lambda _: 0
