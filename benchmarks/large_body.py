"""How long a gateway's event loop pauses while it takes a 60 MB body and passes it on."""

import base64
import json
import os
import socket
import tempfile
import threading
import time
from pathlib import Path

from benchmarks import ratios
from tests.support.checkpoints import write_checkpoint
from tests.support.photos import file_of, noise, user
from tests.support.processes import unfinished_upload
from tests.support.scripted import scripted_stack

ROUNDS, BODY_BYTES = 9, 60_000_000


def body(num_images):
    """Images are padded after their end, so that only the gateway has much to do."""
    padding = BODY_BYTES * 3 // 4 // num_images
    files = (file_of(noise((56, 56))) + os.urandom(padding) for _ in range(num_images))
    urls = (f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return json.dumps({"messages": [user(*parts)], "max_tokens": 1}).encode()


def longest_pause_ms(stack, data):
    """The slowest of the health checks that are sent, one after another, meanwhile."""

    def post():
        with unfinished_upload(stack, length=len(data)) as client:
            client.sendall(data)
            assert client.recv(12).endswith(b"200")

    def check():
        probe.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        while not probe.recv(1024).endswith(b"}"):
            pass

    (sending := threading.Thread(target=post if data else lambda: time.sleep(1))).start()
    seconds = [0]
    with socket.create_connection(("127.0.0.1", stack.port)) as probe:
        while sending.is_alive():
            seconds.append(ratios.timed(check))
            time.sleep(0.002)
    return 1000 * max(seconds)


def main():
    print(ratios.processor())
    ratios.heading("Body", "Longest pause, ms")
    with (
        tempfile.TemporaryDirectory() as folder,
        scripted_stack(write_checkpoint("kimi-vl", Path(folder)), log_level="error") as stack,
    ):
        for label, data in [("None", b""), ("One image", body(1)), ("100 images", body(100))]:
            pauses = [longest_pause_ms(stack, data) for _ in range(ROUNDS)]
            print(f"| {label} | {ratios.spread(pauses)} |")


if __name__ == "__main__":
    main()
