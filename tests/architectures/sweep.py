"""`make test-architectures`: judges every multimodal architecture that vLLM lists.

    python -m tests.architectures.sweep [--keep FOLDER] [NAME ...]

Without names it judges all, and writes the table in docs/models.md. It fails if an answer is wrong,
or if an architecture that the table has as matched no longer is.
"""

import argparse
import gc
import itertools
import os
import pickle
import shutil
import sys
import tempfile
import time
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

from vllm.model_executor.models import registry

from chiasm.models.split.config import inspect_classes_here
from chiasm.runtime.host import machine
from tests.architectures import table
from tests.architectures.forks import FORK
from tests.architectures.judge import WRONG, Verdict, judge
from tests.support.architectures.recipes import RECIPES
from tests.support.processes import RedisServer

PRELOADED = """
chiasm.decoder.main chiasm.decoder.parsers chiasm.encoder.main chiasm.gateway.main
chiasm.preprocessor.main chiasm.models.split.tower chiasm.decoder.plugin.scheduler
chiasm.decoder.plugin.cpu.operators vllm.v1.engine.core vllm.v1.worker.cpu_worker
vllm.v1.worker.cpu.standalone_model_runner vllm.model_executor.models.transformers
vllm.entrypoints.llm openai.resources.chat
"""


def architectures():
    through_transformers = registry._TRANSFORMERS_SUPPORTED_MODELS.items()
    names = {
        *registry._MULTIMODAL_MODELS,
        *(n for n, (_, kind) in through_transformers if "MultiModal" in kind),
    }
    return sorted(names | RECIPES.keys(), key=str.lower)


def judge_all(names, root, redis_url, keep):
    def work(number, name):
        machine._port_numbers = itertools.count(os.getppid() + 20 * number)
        tempfile.tempdir = os.environ["TMPDIR"] = str(root)
        verdict = judge(name, root / name, redis_url)
        (root / name / "verdict").write_bytes(pickle.dumps(verdict))

    waiting, running, verdicts = list(enumerate(names)), {}, {}
    while waiting or running:
        while waiting and len(running) < machine.num_cores():
            number, name = waiting.pop(0)
            shutil.rmtree(root / name, ignore_errors=True)
            (root / name).mkdir(parents=True)
            (process := FORK.Process(target=work, args=(number, name))).start()
            running[process.sentinel] = name, process, time.monotonic()
        for sentinel in wait(running):
            name, process, began = running.pop(sentinel)
            process.join()
            path = root / name / "verdict"
            verdict = (
                pickle.loads(path.read_bytes()) if path.exists() else Verdict(WRONG, "a crash")
            )
            verdicts[name], seconds = verdict, time.monotonic() - began
            print(f"{name} ({seconds:.0f} s): {verdict.result}. {verdict.note:.300}", flush=True)
            if not keep:
                shutil.rmtree(root / name)
    return {name: verdicts[name] for name in names}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", help="parts of the names of architectures")
    parser.add_argument("--keep", type=Path, help="a folder for the checkpoints and the logs")
    arguments = parser.parse_args()
    names = [n for n in architectures() if any(part in n for part in arguments.names or [""])]
    for module in PRELOADED.split():
        import_module(module)
    inspect_classes_here()
    gc.freeze()
    with RedisServer() as redis, tempfile.TemporaryDirectory() as scratch:
        verdicts = judge_all(names, arguments.keep or Path(scratch), redis.url, arguments.keep)
    failed = [
        n
        for n, verdict in verdicts.items()
        if verdict.result == WRONG or table.is_worse(n, verdict)
    ]
    if failed:
        sys.exit(f"wrong, or worse than the table says: {', '.join(failed)}")
    if not arguments.names:
        table.write(verdicts)


if __name__ == "__main__":
    main()
