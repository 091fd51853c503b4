"""The few of vLLM's lines that an operator needs from its start, and the loading's progress."""

import logging
import os
import time
from collections.abc import Iterable, Iterator

from torch import Tensor

from chiasm.decoder.settings import REPORTS

PROGRESS_INTERVAL_S = 30
PROGRESS_LOGGER = "vllm.chiasm"  # only loggers under "vllm" have a handler in its processes
LOGGERS = [
    PROGRESS_LOGGER,
    "vllm.v1.core.kv_cache_utils",  # the KV cache's size
    "vllm.platforms.cuda",  # the attention backend
    "vllm.v1.attention.backends.mla.prefill.selector",
    "vllm.model_executor.layers.fused_moe.oracle",  # the experts' backend
    "vllm.distributed.device_communicators.cuda_communicator",
    "vllm.model_executor.model_loader.default_loader",
    "vllm.compilation",  # whether its cache hit
    "vllm.v1.worker.gpu_worker",  # memory
    "vllm.v1.worker.gpu.model_runner",
]


def let_reports_through() -> None:
    """Lets LOGGERS log at INFO in one of vLLM's processes. Other loggers keep their level."""
    if REPORTS in os.environ:
        for handler in logging.getLogger("vllm").handlers:
            handler.setLevel(logging.NOTSET)
        for name in LOGGERS:
            logging.getLogger(name).setLevel(logging.INFO)


def with_progress(
    weights: Iterable[tuple[str, Tensor]], total_bytes: int
) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights and logs the progress, since vLLM's progress bar does not suit a log."""
    log, num_bytes, logged_at = logging.getLogger(PROGRESS_LOGGER), 0, -float("inf")
    for name, tensor in weights:
        if time.monotonic() - logged_at > PROGRESS_INTERVAL_S:
            log.info("read %.1f of %.1f GiB of weights", num_bytes / 2**30, total_bytes / 2**30)
            logged_at = time.monotonic()
        num_bytes += tensor.nbytes
        yield name, tensor
