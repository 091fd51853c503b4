"""An agent that adds one screenshot a turn, with embeddings of Kimi-K2.5's size.

The checkpoint is a Kimi-K2.5 with one narrow layer and no tower blocks, so a 1080p image is still
2,691 rows of 7,168. It runs with plain attention: on a CPU, vLLM's latent attention has neither the
prefix cache nor the chunked prefill that it has on a GPU.

Time outside the engine is the whole turn less the engine's CPU time. The loop's longest hold is the
slowest health check that the decoder answered meanwhile.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks import ratios
from chiasm_loadtest import pictures
from tests.support.checkpoints import tower_sizes, write_checkpoint
from tests.support.photos import image_part, user
from tests.support.processes import Gateway, RedisServer, Service, wait_until
from tests.support.replies import CHAT

ROWS, WIDTH, DTYPE = 2691, 7168, "bfloat16"
IMAGE_BYTES = ROWS * WIDTH * 2
LANGUAGE = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "max_position_embeddings": 280_000,  # the real 262,144 would end at the 97th image
    "rope_scaling": {"factor": 70.0},
}
SHOWN_TURNS = (1, 2, 5, 10, 20, 50, 100)


@dataclass
class Turn:
    seconds: float
    outside_s: float  # that time, less the CPU time of the engine, which has one thread
    images_moved: float
    units_encoded: float
    held_ms: float
    sent_bytes: int
    reply: dict


def probe(address, longest_s):
    """The decoder's event loop answers health checks, so the slowest shows its longest hold."""
    check = health_pb2_grpc.HealthStub(grpc.insecure_channel(address)).Check
    check(health_pb2.HealthCheckRequest())
    while True:
        seconds = ratios.timed(lambda: check(health_pb2.HealthCheckRequest()))
        longest_s.value = max(longest_s.value, seconds)
        time.sleep(0.003)


class Stack:
    """Every budget has its default. All but the decoder service and its probe run at a low
    priority, so that the probe times the loop and not the wait for one of two cores."""

    def __init__(self, model, running):
        start = running.enter_context
        self.redis = start(RedisServer(maxmemory="4gb"))
        shared = {"redis_url": self.redis.url, "log_level": "warning"}
        self.decoder = start(
            Service(
                "decoder",
                model,
                {"VLLM_MLA_DISABLE": "1"},
                dtype=DTYPE,
                decoder_threads=1,
                max_model_len=LANGUAGE["max_position_embeddings"],
                engine_args="--kv-cache-memory-bytes 256000000",
                **shared,
            )
        )
        self.encoder = start(Service("encoder", model, dtype=DTYPE, **shared))
        preprocessor = start(
            Service("preprocessor", model, encoder_peers=self.encoder.address, **shared)
        )
        peers = {"preprocessor_peers": preprocessor.address, "decoder_peers": self.decoder.address}
        self.gateway = start(Gateway(model, **peers, data_dir=model.parent / "data"))
        for service in (self.decoder, self.encoder, preprocessor, self.gateway):
            service.wait_ready()
        wait_until(lambda: preprocessor.metric("chiasm_peers", state="ready"))
        (self._engine,) = [p for p in self.decoder.descendants() if "EngineCor" in p.name()]
        others = [self.redis, self.encoder, preprocessor, self.gateway]
        lowered = [psutil.Process(other.process.pid) for other in others]
        for process in [*lowered, *preprocessor.descendants(), self._engine]:
            for thread in process.threads():
                os.setpriority(os.PRIO_PROCESS, thread.id, 19)

        spawn = multiprocessing.get_context("spawn")
        self._longest_s = spawn.Value("d")
        prober = spawn.Process(target=probe, args=(self.decoder.address, self._longest_s))
        prober.start()
        running.callback(prober.kill)
        wait_until(lambda: self._longest_s.value)

    def turn(self, messages, **fields):
        return self.send(CHAT, {"messages": messages} | fields)

    def send(self, route, fields):
        """A Turn, or the refusal's text."""
        body = json.dumps({"max_tokens": 1} | fields).encode()
        read, encoded = self._bytes_read(), self.encoder.metric("chiasm_encoded_units_total")
        self._longest_s.value = 0
        engine_s, began = self._engine_seconds(), time.perf_counter()
        response = self.gateway.http.post(route, content=body, timeout=1800)
        seconds, engine_s = time.perf_counter() - began, self._engine_seconds() - engine_s
        held_ms = 1000 * self._longest_s.value
        if response.status_code != 200:
            return f"{response.status_code}: {response.json()['error']['message']}"
        moved = (self._bytes_read() - read) / IMAGE_BYTES
        encoded = self.encoder.metric("chiasm_encoded_units_total") - encoded
        return Turn(
            seconds, seconds - engine_s, moved, encoded, held_ms, len(body), response.json()
        )

    def _bytes_read(self):
        samples = (s for s in self.decoder.metrics() if s.name == "chiasm_cache_bytes_total")
        return sum(sample.value for sample in samples if sample.labels["direction"] == "read")

    def _engine_seconds(self):
        return sum(self._engine.cpu_times()[:2])


@contextmanager
def running_stack():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        sizes = tower_sizes(num_hidden_layers=0, hidden_size=16, num_attention_heads=1)
        config = sizes | {"text_config": LANGUAGE}
        model = write_checkpoint("kimi-k2.5", Path(folder, "model"), config=config)
        yield Stack(model, running)


def with_screenshot(messages, name):
    screenshot = image_part(pictures.screenshot(name, (1920, 1080), 0))
    answer = [{"role": "assistant", "content": "Clicked."}] if messages else []
    return [*messages, *answer, user(screenshot, "What next?")]


def show(label, turn):
    if isinstance(turn, str):
        print(f"| {label} | {turn} |", flush=True)
    else:
        cells = f"{turn.images_moved:.0f} | {turn.units_encoded:.0f} | {turn.seconds:.2f}"
        print(f"| {label} | {cells} | {turn.outside_s:.2f} | {turn.held_ms:.0f} |", flush=True)


def play_stored(stack, num_turns):
    """Each turn sends only its own screenshot."""
    turns, previous = [], None
    for number in range(1, num_turns + 1):
        body = {"input": with_screenshot([], f"stored {number}"), "previous_response_id": previous}
        turn = stack.send("/v1/responses", body)
        assert not isinstance(turn, str), turn
        assert turn.reply["store"]
        if number in SHOWN_TURNS:
            show(f"{number}, stored, sending {turn.sent_bytes >> 10} KiB", turn)
        previous = turn.reply["id"]
        turns.append(turn.outside_s)
    early, late = statistics.median(turns[1:4]), statistics.median(turns[-3:])
    print(
        f"\nOutside the engine: {early:.2f} s for turns 2 to 4 and {late:.2f} s for the last "
        f"three, as medians. The ratio is {late / early:.2f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--stored", action="store_true", help="by previous_response_id")
    options = parser.parse_args()
    print(ratios.processor())
    with running_stack() as stack, ratios.reporting_steal():
        # The first warms every service up. The others give turn 1 a median.
        _, *firsts = [stack.turn(with_screenshot([], f"alone {n}")) for n in range(4)]
        ratios.heading(
            "Turn",
            "Images' embeddings moved",
            "Units encoded",
            "Whole turn, s",
            "Outside the engine, s",
            "Decoder's loop held, ms",
        )
        if options.stored:
            play_stored(stack, options.turns)
            return
        messages, turns = [], []
        for number in range(1, options.turns + 1):
            messages = with_screenshot(messages, f"turn {number}")
            turn = stack.turn(messages)
            if number in SHOWN_TURNS or isinstance(turn, str):
                show(number, turn)
            if isinstance(turn, str):
                break
            turns.append(turn)
            if number == 20:
                show("20 again, with n=16", stack.turn(messages, n=16))
                elsewhere = [{"role": "system", "content": "Another opening."}, *messages]
                show("20 with no prefix hit", stack.turn(elsewhere))
                stack.redis.client.flushall()
                show("20 again, after Redis is flushed", stack.turn(messages))

        print(f"\n{len(turns)} turns were served.")
        print(f"The loop was held for {max(turn.held_ms for turn in turns):.0f} ms at most.")
        if len(turns) >= 21:
            first = statistics.median(turn.outside_s for turn in firsts)
            twentieth = statistics.median(turn.outside_s for turn in turns[18:21])
            print(
                f"Outside the engine: {first:.2f} s for a first turn and {twentieth:.2f} s for "
                f"turns 19 to 21, as medians of three. The ratio is {twentieth / first:.2f}."
            )


if __name__ == "__main__":
    main()
