"""A registry that stops halfway through chosen blobs, and ways to look at a store."""

import json
import random
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

from tests.support.images import MANIFEST, busybox_image, file, layer


def bulky(name, mebibytes=6):
    """A layer of several chunks, with `name`.first before the bulk and `name`.last after it."""
    noise = random.Random(name).randbytes(mebibytes << 20)
    ends = [file(f"{name}.{end}", f"{name}.{end}\n") for end in ("first", "last")]
    return layer(ends[0], file(name, noise), ends[1], compression="plain")


async def pull(engine, reference, **options):
    return [step async for step in engine.pull(reference, **options)][-1]


async def until_reading(steps, layer):
    """Follow a pull until some of the layer has arrived, and all other layers have."""
    async for step in steps:
        rest = [each for each in step if each.state not in ("done", "stored")]
        if [(each.digest, each.done > 0) for each in rest] == [(layer.digest, True)]:
            return


def layer_directories(site):
    return sorted(site.state_dir.glob("images/layers/*"))


def stored_files(site):
    return sorted(site.state_dir.glob("images/*/**/*"))


def workers(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            found += [child] * ("images.workers.pull" in " ".join(child.cmdline()))
    return found


class PacedRegistry:
    """`requests` has the last part of each GET's path. With `credentials`, it wants that header."""

    def __init__(self, layout):
        self.layout = layout
        self.requests = []
        self.credentials = None
        self.is_down = False
        self.stalled = threading.Event()
        self._held = {}
        self._tags = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.registry = self
        self.address = f"127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()

    def publish(self, tag, *layers, **config):
        """Add a runnable image, and give its reference."""
        self._tags[tag] = busybox_image(self.layout, *layers, tag=tag, **config).digest
        return f"{self.address}/app:{tag}"

    def hold(self, layer):
        self._held[layer.digest] = threading.Event()

    def release(self):
        while self._held:
            self._held.popitem()[1].set()

    def blob_file(self, digest):
        return self.layout / "blobs" / digest.replace(":", "/")

    def close(self):
        self.release()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        # A client that tries TLS first, or is killed, is no failure.
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        registry = self.server.registry
        name = self.path.rpartition("/")[2]
        if registry.is_down:
            return self._answer(503, b"{}", {"Retry-After": "3600"})
        if registry.credentials and self.headers["Authorization"] != registry.credentials:
            return self._answer(401, b"{}", {"WWW-Authenticate": 'Basic realm="paced"'})
        if not name:
            return self._answer(200, b"{}")
        if self.command == "GET":
            registry.requests.append(name)
        path = registry.blob_file(registry._tags.get(name, name))
        if not path.is_file():
            return self._answer(
                404, json.dumps({"errors": [{"code": "MANIFEST_UNKNOWN"}]}).encode()
            )
        digest = {"Docker-Content-Digest": registry._tags.get(name, name)}
        return self._answer(200, path.read_bytes(), digest, registry._held.get(name))

    do_HEAD = do_GET

    def _answer(self, status, body, headers=None, held=None):
        self.send_response(status)
        usual = {"Content-Type": MANIFEST, "Content-Length": str(len(body))}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        self.wfile.write(body[: len(body) // 2])
        if held:
            self.server.registry.stalled.set()
            held.wait()
            if self.server.registry.is_down:
                return
        self.wfile.write(body[len(body) // 2 :])
