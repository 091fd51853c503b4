"""What the services themselves cost, over a scripted decoder that costs next to nothing.

The gateway, the preprocessor and Redis are real, and the client shares their cores. A request's
time runs from its first byte to the end of a one-token answer.
"""

import asyncio
import json
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import psutil
import uvloop

from benchmarks import ratios
from chiasm.decoder.chunks import chunk_delay_s
from chiasm.decoder.settings import DecoderOptions
from chiasm_loadtest import pictures
from tests.support.checkpoints import write_checkpoint
from tests.support.photos import image_part, user
from tests.support.replies import CHAT, HELLO
from tests.support.scripted import scripted_stack

STREAMS, TOKENS, ROUNDS = 256, 300, 3
STEP_S = 0.015  # assumed for an H100 with that many sequences


def cached_request_ms(stack, num_images, size, repeats):
    """From the first byte sent to the last byte of a one-token answer."""
    parts = [image_part(pictures.photo(str(seed), size), "low") for seed in range(num_images)]
    body = json.dumps({"messages": [user(*parts, "What is this?")], "max_tokens": 1}).encode()
    connection = HTTPConnection("127.0.0.1", stack.port)

    def ask():
        connection.request("POST", CHAT, body)
        response = connection.getresponse()
        assert b"choices" in response.read()
        return response.headers["server-timing"]

    ask()
    assert f"cached-units;desc={num_images}," in ask()
    return [1000 * ratios.timed(ask) for _ in range(repeats)], len(body)


async def count_events(port):
    """A bare client, so that most of the machine is left to the gateway and the decoder."""
    body = json.dumps({"messages": HELLO, "stream": True, "max_tokens": TOKENS})
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Length: {len(body)}"

    async def stream():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"{head}\r\n\r\n{body}".encode())
        reply = await reader.read()
        writer.close()
        assert reply.count(b" one") == TOKENS
        return reply.count(b'"content":" one')

    return sum(await asyncio.gather(*(stream() for _ in range(STREAMS))))


def streaming(stack, max_delay_s):
    """Tokens and events a second, and tokens for each second of the gateway's CPU time."""
    steps = max(1, int(chunk_delay_s(STREAMS, max_delay_s) / STEP_S))
    stack.decoder.says(" one" * TOKENS, group=steps)
    stack.decoder.pause_s = steps * STEP_S
    gateway = psutil.Process(stack.process.pid)
    began, used = time.perf_counter(), sum(gateway.cpu_times()[:2])
    num_events = uvloop.run(count_events(stack.port))
    seconds, used = time.perf_counter() - began, sum(gateway.cpu_times()[:2]) - used
    return STREAMS * TOKENS / seconds, num_events / seconds, STREAMS * TOKENS / used


def main():
    print(ratios.processor())
    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint("smolvlm", Path(folder))
        loads = [(1, (1920, 1080), 200), (25, (512, 512), 30), (250, (512, 512), 30)]
        with scripted_stack(model, log_level="info", max_model_len=32768) as stack:
            cached = [cached_request_ms(stack, *load) for load in loads]
            delays = (0, DecoderOptions().max_chunk_delay)
            rounds = {delay: [streaming(stack, delay) for _ in range(ROUNDS)] for delay in delays}

    ratios.heading("Cached images", "Body, kB", "Whole request, ms")
    for (count, (width, height), _), (times, num_bytes) in zip(loads, cached, strict=True):
        print(f"| {count} of {width}x{height} | {num_bytes / 1000:.0f} | {ratios.spread(times)} |")
    ratios.heading("--max-chunk-delay", "Tokens/s", "Events/s", "Tokens for a gateway's CPU second")
    for delay, figures in rounds.items():
        print(f"| {delay} |", " | ".join(map(ratios.spread, zip(*figures, strict=True))), "|")


if __name__ == "__main__":
    main()
