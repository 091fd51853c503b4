"""A web server on loopback."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def web_server(host="127.0.0.1"):
    """`routes` maps a path to a file, or to a function of the handler. `seen` lists requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append((self.path, self.headers))
            route = server.routes.get(self.path.partition("?")[0])
            with suppress(ConnectionError):
                if callable(route):
                    route(self)
                else:
                    self.answer(404 if route is None else 200, route or b"")

        def answer(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        server.routes, server.seen, server.closing = {}, [], threading.Event()
        server.url = f"http://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def redirect(location):
    return lambda handler: handler.answer(302, Location=location)
