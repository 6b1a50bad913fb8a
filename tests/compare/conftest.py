"""Stub servers on loopback, and the command run against them."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from kernel_routes.cli import main


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        length = int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(length) or "{}")
        self.server.keys.add(self.headers.get("Authorization"))
        status, reply = self.server.reply(self.path, body)
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        with contextlib.suppress(ConnectionError):  # The client may have given up.
            self.send_response(status)
            if status == 307:
                self.send_header("Location", reply)
            self.end_headers()
            self.wfile.write(content)
            while status == 206:  # The body never ends.
                self.wfile.write(b" ")
                time.sleep(0.05)

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


class Stub(ThreadingHTTPServer):
    """At each step it ranks five `words`, one nat apart and all moved by `shift`.

    `fault` sees each completion request, and may return a status and a body to send instead.
    """

    request_queue_size = 32

    def __init__(self, *, models=("m",), owner="stub", shift=0.0, words="abcde", **behaviour):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cards = [{"id": name, "owned_by": owner} for name in models]
        self.shift = shift if callable(shift) else lambda: shift
        self.words, self.requests, self.keys = words, [], set()
        self.fault = behaviour.get("fault", lambda body: None)
        self.text = behaviour.get("text", str)
        self.pages = behaviour.get("pages", {})

    def reply(self, path, body):
        if path not in ("/v1/completions", "/v1/chat/completions"):
            pages = {"/v1/models": (200, {"data": self.cards})} | self.pages
            return pages.get(path, (404, {}))
        self.requests.append(body)
        if fault := self.fault(body):
            return fault
        if "logprobs" not in body:
            return 200, {"choices": [{"text": self.text(body["prompt"])}]}
        shift, steps = self.shift(), body["max_tokens"]
        top = {word: -1 - rank - shift for rank, word in enumerate(self.words)}
        if path == "/v1/chat/completions":
            listed = [{"token": word, "logprob": value} for word, value in top.items()]
            content = [listed[0] | {"top_logprobs": listed}] * steps
            return 200, {"choices": [{"logprobs": {"content": content}}]}
        logprobs = {
            "tokens": [self.words[0]] * steps,
            "token_logprobs": [top[self.words[0]]] * steps,
            "top_logprobs": [top] * steps,
        }
        return 200, {"choices": [{"logprobs": logprobs}]}


@pytest.fixture
def stub():
    with contextlib.ExitStack() as stack:

        def start(**options):
            server = stack.enter_context(Stub(**options))
            threading.Thread(target=server.serve_forever, args=(0.005,)).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def compare(tmp_path, monkeypatch, capfd):
    """Runs the command in an empty folder. `saved` is the file that it leaves there."""
    monkeypatch.chdir(tmp_path)
    for name in ("BASELINE_API_KEY", "CANDIDATE_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def run(baseline, candidate, *flags, tolerance=0.125):
        """Most tests are of a fixed limit, since a stub has no rounding noise of its own."""
        flags = [f"--tolerance={tolerance}"] * bool(tolerance) + [*flags]
        urls = [getattr(server, "url", server) for server in (baseline, candidate)]
        status = main(["compare", *urls, "--max-tokens=4", *map(str, flags)])
        out, err = capfd.readouterr()
        saved = None
        for path in tmp_path.glob("compare-*.json"):
            saved = json.loads(path.read_text())
            path.unlink()
        return SimpleNamespace(status=status, out=out, err=err, saved=saved)

    return run
