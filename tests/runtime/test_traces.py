import subprocess
import sys

import pytest

from tests.support.processes import users_environment

ONE_SPAN = """
from chiasm.runtime.settings import Settings
from chiasm.runtime.telemetry import traces

traces.configure_traces("gateway", Settings())
with traces.serving("work", {}):
    pass
traces.flush_traces()
"""


@pytest.mark.slow
def test_the_standard_variables_start_tracing_and_name_the_service(collector):
    for more in ({}, {"OTEL_SERVICE_NAME": "front"}, {"OTEL_TRACES_EXPORTER": "none"}):
        env = users_environment({"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url} | more)
        subprocess.run([sys.executable, "-c", ONE_SPAN], env=env, check=True)
    assert list(collector.services.values()) == [{"chiasm-gateway"}, {"front"}]
