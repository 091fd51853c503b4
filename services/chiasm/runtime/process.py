"""The life of a service's process."""

import logging
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.allocator import trim_when_idle
from chiasm.runtime.host.machine import raise_open_file_limit
from chiasm.runtime.settings import Settings

log = logging.getLogger(__name__)

SomeSettings = TypeVar("SomeSettings", bound=Settings)


def run_service(
    role: str, settings: SomeSettings, run: Callable[[SomeSettings], Awaitable[None]]
) -> NoReturn:
    import psutil
    import uvloop

    from chiasm.runtime.telemetry.log_writer import log_writer
    from chiasm.runtime.telemetry.logs import configure_logs
    from chiasm.runtime.telemetry.metrics import configure_metrics
    from chiasm.runtime.telemetry.traces import configure_traces, flush_traces

    configure_logs(role, settings)
    configure_metrics()
    configure_traces(role, settings)
    trim_when_idle()
    raise_open_file_limit()
    status = 1
    try:
        uvloop.new_event_loop().run_until_complete(run(settings))
        status = 0
    except StartupError as error:
        print(f"chiasm: {error}", file=log_writer())
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception:
        log.exception("the %s has failed", role)
    # A normal exit would wait for a thread that is still downloading or loading a model.
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    flush_traces()
    log_writer().drain()
    os._exit(status)
