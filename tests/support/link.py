"""A TCP relay on loopback that stands for a site's link, and can be cut or stalled."""

import socket
import threading
from contextlib import suppress


class Link:
    def __init__(self, target_port):
        self._target, self._open = ("127.0.0.1", target_port), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._silent = []
        self.is_cut, self.stalled, self._allowance = False, threading.Event(), None
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_cut = True
        while self._open:
            with suppress(OSError), self._open.pop() as end:
                end.shutdown(socket.SHUT_RDWR)

    def go_silent(self):
        """Let the open connections lose all that is sent, with no reset. New ones work."""
        self._silent = list(self._open)

    def heal(self):
        self.is_cut, self._allowance = False, None

    def stall_upload_after(self, count):
        self._allowance = count

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while site := self._listener.accept()[0]:
                server = socket.socket()
                self._open += [site, server]
                if self.is_cut or server.connect_ex(self._target):
                    site.close()
                    continue
                for ends in ((site, server, True), (server, site, False)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, upwards):
        with suppress(OSError):
            while chunk := source.recv(16384):
                if source in self._silent:
                    continue
                if upwards and self._allowance is not None:
                    self._allowance -= len(chunk)
                    if self._allowance < 0:
                        self.stalled.set()
                        return
                sink.sendall(chunk)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
