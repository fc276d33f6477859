"""A TCP relay on loopback with the delay and the rate of a long-distance link."""

import queue
import socket
import threading
import time
from contextlib import suppress

_CHUNK_BYTES = 1 << 16


class SlowLink:
    """Each direction has `delay` seconds and `bits` a second to itself."""

    def __init__(self, target_port: int, delay: float, bits: float) -> None:
        self._target, self._delay, self._bits = ("127.0.0.1", target_port), delay, bits
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                far = socket.create_connection(self._target)
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    wire: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
                    threading.Thread(target=self._take, args=(source, wire), daemon=True).start()
                    threading.Thread(target=self._give, args=(wire, sink), daemon=True).start()

    def _take(self, source: socket.socket, wire: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        free_at = 0.0
        with suppress(OSError):
            while chunk := source.recv(_CHUNK_BYTES):
                free_at = max(free_at, time.monotonic()) + 8 * len(chunk) / self._bits
                wire.put((free_at + self._delay, chunk))
                # A router queues only so much, and then the sender has to wait.
                time.sleep(max(free_at - time.monotonic() - self._delay, 0))
        wire.put((free_at + self._delay, b""))

    def _give(self, wire: queue.SimpleQueue[tuple[float, bytes]], sink: socket.socket) -> None:
        with suppress(OSError):
            while True:
                due, chunk = wire.get()
                time.sleep(max(due - time.monotonic(), 0))
                if not chunk:
                    sink.shutdown(socket.SHUT_WR)
                    return
                sink.sendall(chunk)
