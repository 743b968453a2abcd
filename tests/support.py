import io
import json
import os
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image

from benchmarks.serving import FLAWLENS
from training.demo.render import render_part

POST = "/v1/models/flange/inspections"


def encode(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def part_file(seed, defect=None, strength=1.0):
    return encode(render_part(seed, defect, strength)[0], "JPEG", quality=92)


def woven(seed, torn=False):
    """A second rendered product: blue cloth."""
    random, (down, across) = np.random.default_rng(seed), np.mgrid[:384, :384]
    weave = np.sin(down / 2.2 + random.uniform(0, 7)) * np.sin(across / 2.2 + random.uniform(0, 7))
    pixels = (0.55 + 0.25 * weave + random.normal(0, 0.03, weave.shape))[..., None] * (110, 140, 230)
    if torn:
        pixels[150:175, 120:200] = 20
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def flawlens(*arguments, cwd=None, **variables):
    command = [FLAWLENS, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | variables, timeout=280)


@contextmanager
def scripted_server(answer):
    """Takes JSON posts on loopback. `answer(path, body)` gives the status and the reply."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers, body))
            status, reply = answer(self.path, body)
            self.send_response_only(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def eventually(check, seconds=15):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result
