"""A stand-in for a mirror of the Hugging Face Hub that serves files but does not list them."""

import hashlib
import re
import shutil
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

_COMMIT = "0" * 40


class StandInHub(ThreadingHTTPServer):
    """`models` maps a Hub id to a folder. `downloads` notes each file that is sent."""

    request_queue_size = 64

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models = {}
        self.downloads = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", self.path)
        if not route or route[1] not in self.server.models:
            # With this code, transformers cannot even load a tokenizer by the model's id.
            self._answer(404, {"X-Error-Code": "RepoNotFound"})
            return
        file = Path(self.server.models[route[1]], route[2])
        if not file.is_file():
            self._answer(404, {"X-Error-Code": "EntryNotFound"})
            return
        tag = hashlib.sha256(self.path.encode()).hexdigest()
        self._answer(200, {"ETag": tag, "Content-Length": file.stat().st_size})
        if self.command == "GET":
            self.server.downloads.append(route[2])
            with file.open("rb") as content:
                shutil.copyfileobj(content, self.wfile)

    do_HEAD = do_GET

    def _answer(self, status, headers):
        self.send_response(status)
        for name, value in ({"X-Repo-Commit": _COMMIT, "Content-Length": 0} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def stand_in_hub(cache):
    with StandInHub(cache) as hub:
        Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
