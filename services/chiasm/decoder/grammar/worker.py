"""A worker's program. It translates structural tags under limits on time, memory and stack.

A schema that would crash or stall an engine kills this process instead.
"""

import os
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from chiasm.decoder.grammar.lark import refusal, translate
from chiasm.runtime.worker_loop import Results, serve_jobs

MAX_SECONDS = 5  # CPU time, so that a busy machine refuses no more schemas than an idle one
MAX_MEMORY_BYTES = 2**30
MAX_GRAMMAR_CHARS = 8 * 2**20
STACK_BYTES = 2**20  # half of the smallest stack of an engine's thread
TOO_LARGE = "The schema is too large or too deeply nested to compile"

_small_stack = ThreadPoolExecutor(1)


def _run(tag: str, _: bytes) -> Results:
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # its signal ends the process
    grammar = _small_stack.submit(translate, tag).result()
    if len(grammar.lark) + sum(map(len, grammar.unenforced)) > MAX_GRAMMAR_CHARS:
        raise refusal(TOO_LARGE)
    yield grammar, b""


if __name__ == "__main__":
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a crash may quote the schema
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    serve_jobs(_run)
