"""A stream's gaps between tokens beside long image prompts, with and without a prefiller.

The decoder has the first half of the cores to itself, and all else has the other half. The images
are encoded beforehand, so that only prefill is measured.

Three prompts with a 1080p image arrive in turn. The one engine reads 64 tokens of a prompt in each
step, as is the default on a CPU. Longer steps would give it longer gaps and a quicker first token.
"""

import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil

from benchmarks import ratios
from benchmarks.sides import model_folder
from tests.support.photos import photo, user
from tests.support.processes import Serve, wait_until

ROUNDS, PROMPTS = 3, 3
CORES = sorted(os.sched_getaffinity(0))
OWN, OTHERS = CORES[: len(CORES) // 2], CORES[len(CORES) // 2 :]
PICTURE = photo("chelsea", (1920, 1080))
numbers = itertools.count()


def pin(process, cores):
    for member in (process, *process.children(recursive=True)):
        for thread in member.threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)


def long_prompt(stack):
    """Its opening is new, so no prefix is cached. Returns the seconds to its one token."""
    message = user(f"{next(numbers)}. Look:", PICTURE, "What is this?")
    return ratios.timed(lambda: stack.chat(message, max_tokens=1))


def measure(stack):
    """The stream's median gap and its 99th percentile in ms, and a prompt's median seconds."""
    times, done = [], threading.Event()

    def follow():
        options = {"max_tokens": 4000, "stream": True, "extra": {"ignore_eos": True}}
        with stack.chat(user(f"{next(numbers)}. Tell me a long story."), **options) as chunks:
            for _ in itertools.takewhile(lambda _: not done.is_set(), chunks):
                times.append(time.perf_counter())

    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(follow)
        wait_until(lambda: len(times) > 5)
        seconds = [long_prompt(stack) for _ in range(PROMPTS)]
        done.set()
        following.result()
    return *np.percentile(1000 * np.diff(times[5:]), [50, 99]), np.median(seconds)


def main():
    options = {"max_model_len": 4096, "decoder_threads": len(OWN)}
    with (
        Serve(model_folder(), **options) as whole,
        Serve(model_folder(), prefillers=1, **options) as split,
    ):
        for stack in (whole, split):
            long_prompt(stack.wait_ready())
        pin(psutil.Process(), OTHERS)
        pin(whole.child("decoder"), OWN)
        pin(split.child("decode"), OWN)
        rounds = [[measure(stack) for stack in (whole, split)] for _ in range(ROUNDS)]
        assert split.metric("chiasm_remote_prefills_total", outcome="done") >= ROUNDS * PROMPTS
    print(ratios.processor())
    ratios.heading("Work", "One engine", "RemotePrefill", "Ratio")
    labels = ["Median gap, ms", "99th percentile, ms", "A long prompt's first token, s"]
    for label, (before, after) in zip(labels, np.transpose(rounds), strict=True):
        ratios.row(label, before, after)


if __name__ == "__main__":
    main()
