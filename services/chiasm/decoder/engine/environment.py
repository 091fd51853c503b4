"""What must be settled before torch and vLLM are imported."""

import os
import re
from contextlib import suppress
from pathlib import Path

from chiasm.decoder.engine.device import engine_device, vllm_is_built_for_cpu
from chiasm.decoder.settings import OUR_ENGINE, REPORTS, DecoderOptions
from chiasm.runtime.host.cores import (
    LONG_SPIN,
    SHORT_SPIN,
    cores_are_shared,
    tune_cpu_libraries,
    use_threads,
)
from chiasm.runtime.settings import CPU_OPERATORS


def prepare_environment(options: DecoderOptions) -> None:
    """Sets vLLM's and torch's environment variables, unless the operator has."""
    # Our worker stops the long spin whenever an encoder says that it needs the cores.
    gives_way = cores_are_shared() and not re.search("--worker[-_]cls", options.engine_args)
    tune_cpu_libraries(LONG_SPIN if gives_way else SHORT_SPIN)
    defaults = {
        OUR_ENGINE: "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "DEBUG" if options.log_level == "debug" else "WARNING",
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        # A process that has used gRPC cannot be forked.
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        # Binding assumes that the engine has the machine to itself.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    if options.log_level == "info":
        defaults[REPORTS] = "1"
    if folder := options.compile_cache_dir:
        with suppress(OSError):  # the decoder says so, once it has a log
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            defaults["VLLM_CACHE_ROOT"] = str(folder.absolute())
    if options.log_format == "json" and options.log_level != "debug":
        defaults["VLLM_LOGGING_CONFIG_PATH"] = str(Path(__file__).with_name("logging.json"))
    if options.host in ("127.0.0.1", "localhost") and os.path.exists("/sys/class/net/lo"):
        defaults |= {
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "UCX_NET_DEVICES": "lo",
        }
    on_cpu = engine_device(options.decoder_device) == "cpu"
    os.environ[CPU_OPERATORS] = str(int(on_cpu))
    if on_cpu:
        use_threads(options.decoder_threads)  # right for one worker, which a fork can then be
        defaults["UCX_TLS"] = "tcp,self"  # on a GPU, UCX finds the quickest way itself
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # or the experts' router needs a C++ compiler
        if not vllm_is_built_for_cpu():
            os.environ.pop("VLLM_TARGET_DEVICE", None)  # with "cpu", vLLM would skip our platform
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
