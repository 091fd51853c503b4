"""A process that translates structural tags under limits on time, memory and stack.

A schema that would crash or stall an engine kills this process instead. Each tag on stdin and each
outcome on stdout is one line of JSON.
"""

import json
import resource
import signal
import sys
import threading
from dataclasses import asdict
from typing import Any

from chiasm.decoder.grammar.lark import translate
from chiasm.runtime.errors import InvalidRequest

MAX_SECONDS = 5  # CPU time, so that a busy machine refuses no more schemas than an idle one
MAX_MEMORY_BYTES = 2**30
STACK_BYTES = 2**20  # half of the smallest stack of an engine's thread


def outcome(tag: str) -> dict[str, Any]:
    try:
        return {"grammar": asdict(translate(tag))}
    except InvalidRequest as error:
        return {"refusal": [error.message, error.param, error.code]}


def serve() -> None:
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # its signal ends the process
        print(json.dumps(outcome(json.loads(line))), flush=True)


if __name__ == "__main__":
    # The parent drains on these signals, and needs its workers to finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=serve).start()
