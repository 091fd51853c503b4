"""Stock vLLM and Chiasm, each behind one URL."""

import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import httpx
import psutil
import torch

from benchmarks import documents
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.runtime.host.machine import free_port, num_cores
from chiasm.runtime.settings import DEFAULT_MODEL
from tests.support.processes import Process, Serve, flags

ON_GPU = torch.cuda.is_available()
SHARED = {"dtype": "bfloat16" if ON_GPU else "float32", "max_model_len": 4096}
# Equal for both sides, and small enough for two engines on one device.
MEMORY = {"kv_cache_memory_bytes": 512 * 2**20}
SHARED |= {"gpu_memory_utilization": 0.3} if ON_GPU else {}


def model_folder():
    checkpoint = Checkpoint(DEFAULT_MODEL)
    checkpoint.fetch(checkpoint.shards)
    return checkpoint.folder


@dataclass
class Running:
    url: str
    processes: list[Process]
    seconds_to_ready: float

    def pss_bytes(self):
        roots = [psutil.Process(process.process.pid) for process in self.processes]
        everyone = [p for root in roots for p in (root, *root.children(recursive=True))]
        return sum(process.memory_full_info().pss for process in everyone)


class StockServer(Process):
    """With its caches on, and with each setting that we found to help an engine on a CPU."""

    def __init__(self, threads, **more):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        options = SHARED | MEMORY | {"model": model_folder(), "host": "127.0.0.1", "port": port}
        options |= {"trust_request_mm_kwargs": True} | more
        environment = {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        if not ON_GPU:
            options |= {
                "enforce_eager": True,
                "block_size": 32,
                "distributed_executor_backend": "uni",
            }
            environment |= threads | {
                "VLLM_CPU_OMP_THREADS_BIND": "nobind",
                "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
                "CHIASM_CPU_OPERATORS": "1",  # the official wheel has none of its own
            }
        server = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
        super().__init__([*server, *flags(**options)], environment)

    def is_ready(self):
        time.sleep(0.2)
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health").status_code == 200


class Router(Process):
    """vllm-router. Its clients name their session, which is what its best policies go by."""

    POLICIES = ("sticky_least_loaded", "consistent_hash", "cache_aware")

    def __init__(self, servers, policy):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        options = flags(host="127.0.0.1", port=port, policy=policy, log_level="warning")
        options += flags(prometheus_host="127.0.0.1", prometheus_port=free_port())
        program = [sys.executable, "-m", "vllm_router.launch_router"]
        super().__init__([*program, *options, "--worker-urls", *(one.url for one in servers)])

    is_ready = StockServer.is_ready


class Stock:
    # It ignores `detail`, and this is the same thing in its words.
    low_detail = {"mm_processor_kwargs": {"do_image_splitting": False}}
    show_document = staticmethod(documents.as_pictures)

    @contextmanager
    def start(self, replicas):
        threads = {"OMP_NUM_THREADS": str(num_cores())}
        # Spinning threads are the quicker alone, and far the slower beside another engine.
        threads |= {"OMP_WAIT_POLICY": "PASSIVE"} if replicas > 1 else {}
        with ExitStack() as running:
            began, servers = time.perf_counter(), []
            for _ in range(replicas):
                servers.append(running.enter_context(StockServer(threads)))
                if ON_GPU:  # an engine must be alone while it measures the device
                    servers[-1].wait_ready()
            front, *_ = [server.wait_ready() for server in servers]
            if replicas > 1:
                front = running.enter_context(Router(servers, Router.POLICIES[0])).wait_ready()
            yield Running(front.url, servers, time.perf_counter() - began)


class Chiasm:
    """With its defaults, but for `options`. Redis outlives the replicas, as in a deployment."""

    low_detail = {}
    show_document = staticmethod(documents.as_pdf)

    def __init__(self, redis, **options):
        memory = " ".join(flags(**MEMORY))
        # Stock gets a PDF's pages as bare images, so labels would give the sides other prompts.
        own = {"engine_args": memory, "redis_url": redis.url, "label_pages": "off"}
        self._options = SHARED | own | options
        self._redis = redis

    @contextmanager
    def start(self, replicas):
        folder, began = model_folder(), time.perf_counter()
        with Serve(folder, decoders=replicas, encoders=replicas, **self._options) as serve:
            serve.wait_ready()
            while serve.metric("chiasm_peers", state="down"):
                time.sleep(0.1)
            yield Running(serve.url, [serve, self._redis], time.perf_counter() - began)
            serve.process.terminate()
            serve.process.wait()
