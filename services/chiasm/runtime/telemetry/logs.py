"""Log lines, each with its service and the id of the request being served."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

from chiasm.runtime.settings import Settings
from chiasm.runtime.telemetry.log_writer import LogHandler

request_id: ContextVar[str] = ContextVar("request_id", default="")


class JsonFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._role,
            "logger": record.name,
            "message": record.getMessage(),
        }
        line |= getattr(record, "fields", {})
        if request_id.get():
            line["request_id"] = request_id.get()
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = (f"{name}={value}" for name, value in getattr(record, "fields", {}).items())
        return " ".join([super().formatMessage(record), *fields])


def configure_logs(role: str, settings: Settings) -> None:
    handler = LogHandler()
    if settings.log_format == "json":
        handler.setFormatter(JsonFormatter(role))
    else:
        handler.setFormatter(TextFormatter("%(levelname)s %(message)s"))
    # Libraries stay at warning: at lower levels some of them log URLs and payloads.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("chiasm").setLevel(settings.log_level.upper())
    logging.captureWarnings(True)
    # gRPC logs a harmless error when a caller hangs up between our last reply and the closing
    # status.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: not record.getMessage().startswith("ExecuteBatchError")
    )
