"""A Hugging Face hub on loopback. Like the real one, it redirects weights to a second host."""

import contextlib
import hashlib
import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPOSITORY = "maker/tiny"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
BLOCK = 1 << 15


class Hub:
    def __init__(self):
        self.files = {
            "config.json": b'{"model_type": "llama"}',
            "generation_config.json": b"",
            "tokenizer_config.json": b"{}",
            "tokenizer.json": b'{"model": {}}',
            "model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode(),
        } | {name: random.Random(name).randbytes(10 * BLOCK) for name in SHARDS}
        self.commit = "c0ffee" * 6 + "1234"
        self.token = None  # Set, it makes the model private.
        self.faults = []  # For the next transfers of weights: "cut", "hang", "busy", "damaged" or "page".
        self.intercept = lambda method, name: None  # May return a (status, headers) to answer with.
        self.etag = self.true_etag
        self.gives_sizes = True
        self.honours_ranges = True
        self.seconds = {}  # How long a file of weights takes to send.
        self.requests = []  # (host, method, file, headers)
        self.closing = threading.Event()
        self.url = self.storage_url = None

    def true_etag(self, name):
        data = self.files[name]
        large = name.endswith(".safetensors")
        return (hashlib.sha256(data) if large else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()

    def describe(self, name, etag_header):
        return {"X-Repo-Commit": self.commit, etag_header: f'"{self.etag(name)}"'}

    def downloads(self, name):
        return [headers for *request, headers in self.requests if request == ["storage", "GET", name]]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, headers=None, size=0):
        self.send_response(status)
        for name, value in ({"Content-Length": size} | (headers or {})).items():
            if self.server.hub.gives_sizes or self.command == "GET" or name not in ("Content-Length", "X-Linked-Size"):
                self.send_header(name, str(value))
        self.end_headers()

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server.hub, self.path
        name = path.rpartition("/")[2]
        revisions = ("main", "v%2F1", hub.commit)
        hub.requests.append((self.server.role, self.command, name, self.headers))
        if answer := hub.intercept(self.command, name):
            self.reply(*answer)
        elif self.server.role == "storage":
            self.send_weights(hub, hub.files[name], hub.seconds.get(name, 0))
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401)
        elif path.startswith("/small/"):
            self.reply(200, hub.describe(name, "ETag"), len(hub.files[name]))
            self.wfile.write(hub.files[name] if self.command == "GET" else b"")
        elif name in hub.files and path in [f"/{REPOSITORY}/resolve/{at}/{name}" for at in revisions]:
            data, headers = hub.files[name], hub.describe(name, "X-Linked-ETag")
            if name.endswith(".safetensors"):
                self.reply(302, headers | {"X-Linked-Size": len(data), "Location": f"{hub.storage_url}/{name}"})
            else:
                self.reply(307, headers | {"Location": f"/small/{name}"})
        elif path.startswith(f"/{REPOSITORY}/"):
            self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.commit})
        else:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})

    def send_weights(self, hub, data, seconds):
        fault = hub.faults.pop(0) if hub.faults else None
        if fault == "busy" or self.command == "HEAD":
            self.reply(503 if fault else 403, {"Retry-After": 0}, 4)
            self.wfile.write(b"oops")
            return
        if fault == "page":
            self.reply(200, size=6)
            self.wfile.write(b"Log in")
            return
        if fault == "damaged":
            data, fault = data[:BLOCK] + bytes(1) * 8 + data[BLOCK + 8 :], None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.honours_ranges else 0
        span = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        self.reply(206 if start else 200, span, len(data) - start)
        for at in range(start, start + 2 * BLOCK if fault else len(data), BLOCK):
            time.sleep(seconds * BLOCK / len(data))
            self.wfile.write(data[at : at + BLOCK])
        if fault == "hang":
            hub.closing.wait()


@contextlib.contextmanager
def running_hub():
    hub = Hub()
    with contextlib.ExitStack() as stack:
        for role, attribute, host in [("hub", "url", "127.0.0.1"), ("storage", "storage_url", "localhost")]:
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.hub, server.role = hub, role
            setattr(hub, attribute, f"http://{host}:{server.server_port}")
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
        stack.callback(hub.closing.set)
        yield hub
