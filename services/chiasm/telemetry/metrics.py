"""What the metrics of all services have in common."""

import prometheus_client as prometheus

from chiasm.errors import StartupError

SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


def configure_metrics() -> None:
    """Puts the process's own figures under the chiasm_ prefix, like all the others."""
    prometheus.disable_created_metrics()
    prometheus.REGISTRY.unregister(prometheus.GC_COLLECTOR)
    prometheus.REGISTRY.unregister(prometheus.PLATFORM_COLLECTOR)
    prometheus.REGISTRY.unregister(prometheus.PROCESS_COLLECTOR)
    prometheus.ProcessCollector(namespace="chiasm")


def serve_metrics(host: str, port: int) -> None:
    try:
        prometheus.start_http_server(port, host)
    except OSError as error:
        raise StartupError(
            f"cannot serve metrics on {host}:{port} ({error.strerror}); set --metrics-port"
        ) from None
