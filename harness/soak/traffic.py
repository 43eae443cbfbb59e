"""Requests as clients send them: late, streamed, aborted or abandoned."""

import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from harness.servers.server import ADMIN
from sglang_lilicorr.http_client import local_session

_PATIENCE = 600


@dataclass
class Order:
    body: dict
    """For /generate."""
    delay: float = 0.0
    stream: bool = False
    leave: str | None = None
    """After its first event, the client may "abort" or "disconnect"."""
    answers: list[dict] = field(default_factory=list)
    """One for each of `n`. A disconnected client's is what it had read."""
    chunks: list[str] = field(default_factory=list)
    """The text so far at each streamed event."""

    @classmethod
    def of(cls, body: dict, rng: random.Random) -> "Order":
        is_single = body["sampling_params"].get("n", 1) == 1
        leave = rng.choices([None, "abort", "disconnect"], [10, is_single, is_single])[0]
        stream = is_single and (bool(leave) or rng.random() < 0.4)
        return cls(body, rng.expovariate(5), stream, leave)


def send(url: str, order: Order) -> Order:
    time.sleep(order.delay)
    body = order.body | ({"stream": True, "rid": uuid.uuid4().hex} if order.stream else {})
    with local_session().post(f"{url}/generate", json=body, stream=True, timeout=_PATIENCE) as got:
        if not got.ok:
            raise RuntimeError(f"{body} was refused: {got.text}")
        if not order.stream:
            answers = got.json()
            order.answers = answers if isinstance(answers, list) else [answers]
            return order
        for line in got.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                order.answers = [json.loads(line.removeprefix(b"data: "))]
                order.chunks.append(order.answers[0].get("text", ""))
                if order.leave == "disconnect":
                    break
                if order.leave == "abort" and len(order.chunks) == 1:
                    local_session().post(
                        f"{url}/abort_request", json={"rid": body["rid"]}, headers=ADMIN
                    ).raise_for_status()
    return order


def send_all(url: str, orders: list[Order], clients: int) -> list[Order]:
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda order: send(url, order), orders))


def held_slots(url: str) -> int:
    """KV slots that are neither free nor in the prefix cache, once no request is left."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        time.sleep(0.3)
        loads = local_session().get(f"{url}/v1/loads", timeout=_PATIENCE).json()["loads"]
        if not any(load["num_running_reqs"] + load["num_waiting_reqs"] for load in loads):
            return sum(load["num_used_tokens"] for load in loads)
    raise TimeoutError("The server never became idle.")
