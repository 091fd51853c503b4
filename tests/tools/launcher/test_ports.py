"""The ports that `chiasm serve` picks for its services."""

import pytest

from chiasm.gateway.fleet.models_file import Listed
from chiasm.runtime.host.machine import free_port
from chiasm.tools.launcher import children
from chiasm.tools.launcher.settings import ServeSettings


@pytest.mark.parametrize("setting", ["port", "probe_port"])
@pytest.mark.parametrize("distance", range(1, 9))
def test_no_service_gets_a_port_that_the_gateway_will_listen_on(setting, distance, tmp_path):
    """Ports are picked in order, so one just after the last pick is in the way."""
    taken = free_port() + distance
    settings = ServeSettings(prefillers=1, **{setting: taken})
    ((*others, gateway),) = children.services([Listed(settings)], [], tmp_path)
    assert gateway.environment[f"CHIASM_{setting.upper()}"] == str(taken)
    for child in others:
        assert str(taken) not in [v for k, v in child.environment.items() if k.endswith("_PORT")]
