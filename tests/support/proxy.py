"""A TCP proxy on loopback, for an address that turns slow or moves to another server."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial


class Proxy(socketserver.ThreadingTCPServer):
    """New connections go to `target`. Replies are held for `delay_s`, and pass through `edit`."""

    daemon_threads = True
    delay_s = 0
    edit = staticmethod(lambda data: data)

    def finish_request(self, client, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=(client, server, False), daemon=True).start()
            self._pump(server, client, True)

    def _pump(self, source, sink, is_reply):
        with suppress(OSError):
            while data := source.recv(2**20):
                time.sleep(self.delay_s * is_reply)
                sink.sendall(self.edit(data) if is_reply else data)
            sink.shutdown(socket.SHUT_RDWR)


@contextmanager
def proxy_to(port):
    with Proxy(("127.0.0.1", 0), None) as proxy:
        proxy.target, proxy.url = port, f"redis://127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class Cutter:
    """Breaks the first connection to a decoder that has carried so many more bytes of answers."""

    def __init__(self):
        self._left = {}  # by proxy

    def cut_after(self, num_bytes):
        self._left = dict.fromkeys(range(2), num_bytes)

    def edit(self, proxy, data):
        if (left := self._left.get(proxy, 1)) <= 0:
            self._left = {}
            raise ConnectionResetError
        if not self._left or b"decoder" in data:  # as a heartbeat has
            return data
        self._left[proxy] -= len(data)
        return data[:left]


@contextmanager
def reached_twice(port):
    """Two addresses of one decoder, and a Cutter for both."""
    cutter = Cutter()
    with proxy_to(port) as first, proxy_to(port) as second:
        first.edit, second.edit = partial(cutter.edit, 0), partial(cutter.edit, 1)
        yield ",".join(f"127.0.0.1:{p.server_address[1]}" for p in (first, second)), cutter
