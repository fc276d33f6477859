"""An HTTP CONNECT proxy on loopback. Whatever host it is asked for, it connects to loopback."""

import socket
import threading
from contextlib import suppress

from tests.support.link import Link


class Proxy(Link):
    """With `credentials`, in base64, it refuses a request that lacks them."""

    def __init__(self, target_port, credentials=None):
        self.asked, self._credentials = [], credentials
        super().__init__(target_port)

    def _accept(self):
        with suppress(OSError):
            while site := self._listener.accept()[0]:
                self._open.append(site)
                threading.Thread(target=self._tunnel, args=(site,), daemon=True).start()

    def _tunnel(self, site):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := site.recv(1)):
            head += byte
        self.asked.append(" ".join(head.decode().split()[:2]))
        if self._credentials and f"Basic {self._credentials}" not in head.decode():
            site.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            return
        server = socket.create_connection(self._target)
        self._open.append(server)
        site.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        threading.Thread(target=self._pump, args=(server, site, False), daemon=True).start()
        self._pump(site, server, True)
