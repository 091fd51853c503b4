import functools
import os
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from hypothesis import settings
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.runtime.settings import CPU_OPERATORS, DEFAULT_MODEL
from tests.support.checkpoints import write_checkpoint
from tests.support.kubernetes import control_plane
from tests.support.processes import RedisServer

pytest_plugins = ["tests.parallel"]

# The references run in this process, beside the services that they check.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Some tests use vLLM's layers and parser in this process. `processes` keeps it from children.
os.environ[CPU_OPERATORS] = "1"
# `chiasm serve` must not keep the tests' files among the user's own.
os.environ["XDG_DATA_HOME"] = (_data_home := tempfile.TemporaryDirectory()).name

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def smolvlm():
    """The folder of the real SmolVLM2-256M."""
    checkpoint = Checkpoint(DEFAULT_MODEL)
    checkpoint.fetch(checkpoint.shards)
    return checkpoint.folder


@pytest.fixture(scope="session")
def smolvlm_reference(smolvlm):
    from tests.support.references import SmolVlmReference

    return SmolVlmReference(smolvlm)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives a family's tiny checkpoint."""
    return functools.cache(lambda name: write_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def reference(tiny):
    """Gives the reference for a family's tiny checkpoint."""
    from tests.support.references import REFERENCES

    return functools.cache(lambda name: REFERENCES[name](tiny(name)))


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running


@pytest.fixture(autouse=True)
def ordinary_priority():
    """As root, the AV1 encoder makes its caller real-time. Children would inherit that and hang."""
    yield
    if hasattr(os, "sched_getscheduler") and os.sched_getscheduler(0) == os.SCHED_FIFO:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@pytest.fixture(scope="module")
def collector():
    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        spans, services = [], defaultdict(set)  # the latter by trace

        def Export(self, request, context):  # noqa: N802
            for resource in request.resource_spans:
                spans = [span for scope in resource.scope_spans for span in scope.spans]
                named = {a.key: a.value.string_value for a in resource.resource.attributes}
                self.spans += spans
                for span in spans:
                    self.services[span.trace_id.hex()].add(named["service.name"])
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    Collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield Collector
    server.stop(None)
