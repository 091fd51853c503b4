"""What the metrics of all services have in common."""

import functools
from contextlib import suppress

import prometheus_client as prometheus
import psutil

from chiasm.runtime.errors import StartupError

SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


def configure_metrics() -> None:
    """Replaces the default collectors with one whose process metrics have the chiasm_ prefix."""
    prometheus.disable_created_metrics()
    prometheus.REGISTRY.unregister(prometheus.GC_COLLECTOR)
    prometheus.REGISTRY.unregister(prometheus.PLATFORM_COLLECTOR)
    prometheus.REGISTRY.unregister(prometheus.PROCESS_COLLECTOR)
    prometheus.ProcessCollector(namespace="chiasm")


def _children_bytes() -> float:
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_info().rss
    return total


@functools.cache
def _measure_children() -> None:
    about = "Resident memory of the engine's processes, or of the decode workers."
    prometheus.Gauge("chiasm_children_resident_memory_bytes", about).set_function(_children_bytes)


def serve_metrics(host: str, port: int) -> None:
    _measure_children()
    try:
        prometheus.start_http_server(port, host)
    except OSError as error:
        raise StartupError(
            f"cannot serve metrics on {host}:{port} ({error.strerror}); set --metrics-port"
        ) from None
