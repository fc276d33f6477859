"""A web server on loopback, to download from."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace


@contextmanager
def serving(folder, faults=(), seen=None):
    """Serve `folder`, with ranges, and append each request's headers to `seen`.

    The first requests meet one of `faults` each: "cut", "busy", "redirect" or "ignore range".
    """
    faults = iter(faults)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if seen is not None:
                seen.append(self.headers)
            fault = next(faults, None)
            path = folder / self.path.lstrip("/")
            if fault == "busy":
                self.answer(503)
            elif fault == "redirect":
                self.answer(302, {"Location": self.path})
            elif not path.is_file():
                self.answer(404)
            else:
                self.send_file(path.read_bytes(), fault)

        def send_file(self, content, fault):
            if "Range" not in self.headers or fault == "ignore range":
                self.answer(200, body=content, cut=fault == "cut")
                return
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            if start >= len(content):
                self.answer(416)
                return
            headers = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}
            self.answer(206, headers, content[start:], cut=fault == "cut")

        def answer(self, status, headers=None, body=b"", cut=False):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if cut else body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def skip_retry_pauses(monkeypatch):
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
