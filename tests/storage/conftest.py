"""Each test runs on SQLite with a folder, and on PostgreSQL with S3."""

import functools
import json
from contextlib import ExitStack

import openai
import pytest

from tests.support.processes import Gateway, wait_until
from tests.support.scripted import scripted_stack
from tests.support.stores import LocalPlace, Postgres, Seaweed, SharedPlace

TENANTS = [
    {"name": "ours", "keys": ["none"]},
    {"name": "theirs", "keys": ["theirs"]},
    {"name": "small", "keys": ["small"], "max_storage_bytes": "20KiB"},
]


@pytest.fixture(scope="package")
def running_stack(tiny):
    with scripted_stack(tiny("qwen3-vl"), log_level="info") as stack:
        yield stack


@pytest.fixture(scope="package", params=["local", pytest.param("shared", marks=pytest.mark.slow)])
def new_place(request, tmp_path_factory):
    """Gives an empty database with an empty object store."""
    if request.param == "local":
        yield lambda: LocalPlace(tmp_path_factory.mktemp("local"))
        return
    folder = tmp_path_factory.mktemp("shared")
    with Postgres(folder / "rows") as postgres, Seaweed(folder / "bytes") as seaweed:
        yield functools.partial(SharedPlace, postgres.wait_ready(), seaweed.wait_ready())


class StoringGateway(Gateway):
    def __init__(self, stack, place, tenants, **options):
        self.stack, self.decoder, self.place = stack, stack.decoder, place
        own = {"preprocessor_peers": stack.preprocessor.address, "tenants": tenants}
        own |= {"decoder_peers": stack.decoder.address, "served_model_name": "chat"}
        super().__init__(stack.model, env=place.variables, **own | place.options | options)
        self.model, self.http.headers["x-api-key"] = "chat", "none"

    def client_of(self, tenant):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=tenant, max_retries=0)

    def upload(self, content, name="a.bin", purpose="user_data", **more):
        return self.client.files.create(file=(name, content), purpose=purpose, **more)


@pytest.fixture(scope="package")
def new_gateway(running_stack, tmp_path_factory):
    (tenants := tmp_path_factory.mktemp("keys") / "t.json").write_text(
        json.dumps({"tenants": TENANTS})
    )
    return lambda place, **options: StoringGateway(running_stack, place, tenants, **options)


@pytest.fixture(scope="package")
def running_gateway(new_gateway, new_place):
    with new_gateway(new_place()) as gateway:
        yield gateway.wait_ready()


@pytest.fixture
def gateway(running_gateway):
    # An earlier test may have stopped the stores. Until it finds them back, it keeps no response.
    wait_until(lambda: running_gateway.metric("chiasm_storage_up"), 60)
    running_gateway.decoder.says("ok")
    return running_gateway


@pytest.fixture
def start(new_gateway, running_stack):
    """Starts a gateway that lasts for the test."""
    running_stack.decoder.says("ok")
    with ExitStack() as running:
        yield lambda place, **options: running.enter_context(new_gateway(place, **options))
