"""A gRPC server with health, reflection, Describe, metrics and draining."""

import asyncio
import gc
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import Counter

from chiasm.runtime.concurrency import first_of, stop_signal
from chiasm.runtime.errors import RequestError, StartupError, Unavailable
from chiasm.runtime.host.machine import join_address
from chiasm.runtime.lifecycle import Lifecycle
from chiasm.runtime.settings import Settings
from chiasm.runtime.telemetry import traces
from chiasm.runtime.telemetry.logs import request_id
from chiasm.runtime.tenancy import TenantShare, current_tenant
from chiasm.wire.rpc import status
from chiasm.wire.rpc.options import PROTOCOL, SERVER_OPTIONS
from chiasm.wire.rpc.streams import CALLER_CLOSES_KEY, REQUEST_ID_KEY, ServerStream, chunks
from chiasm.wire.rpc.tls import PeerTls
from chiasm.wire.v1 import peer_pb2, peer_pb2_grpc

log = logging.getLogger(__name__)

CALLS = Counter("chiasm_rpc_calls", "gRPC calls served, by outcome.", ["method", "outcome"])

SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING
# The name of the health check that passes even while a server loads or drains. The check named ""
# passes only when it is ready for work.
LIVENESS = "liveness"
# How long a finished call stays open for its caller to close it; see CALLER_CLOSES_KEY.
CLOSE_TIMEOUT_S = 30


def _wait_forever() -> Awaitable[None]:
    return asyncio.get_running_loop().create_future()


@dataclass(frozen=True)
class Service:
    """A loaded service: what it is, and the handler of its one streaming method."""

    description: peer_pb2.DescribeResponse
    handle: Callable[[ServerStream[Any, Any]], Awaitable[None]]
    # A background job that runs as long as the service. If it raises, the server stops.
    keep_running: Callable[[], Awaitable[None]] = _wait_forever
    # True if the service's work comes through another process. After SIGTERM it then keeps running
    # while that process drains.
    drains_with_others: bool = False
    # Returns the part of the description that changes while the service runs.
    current: Callable[[], peer_pb2.DescribeResponse] = peer_pb2.DescribeResponse
    # Awaited at shutdown after the service's calls have ended, within the same time limit.
    linger: Callable[[], Coroutine[Any, Any, None]] | None = None
    model_files: Sequence[Path] = ()  # that it hands out to its callers


class RpcServer:
    def __init__(self, role: str, contract: ServiceDescriptor, settings: Settings, port: int):
        self._role = role
        self._contract = contract
        self._settings = settings
        self._address = join_address(settings.host, port)
        self._lifecycle = Lifecycle(role)
        self._health = health.aio.HealthServicer()
        self._service: Service | None = None
        self._tls = PeerTls.of(settings)

    async def run(
        self, load: AbstractAsyncContextManager[Service], stop: asyncio.Event | None = None
    ) -> None:
        """Listens at once, turns ready when `load` has been entered, and drains on `stop`."""
        stopped = asyncio.ensure_future((stop or stop_signal()).wait())
        await self._set_health(ready=False)
        await self._health.set(LIVENESS, SERVING)
        server = self._bind()
        probes = self._bind_probes()
        for listening in (server, *probes):
            await listening.start()
        serving = asyncio.ensure_future(self._serve(load, stopped, server))
        try:
            await asyncio.wait([serving, stopped], return_when=asyncio.FIRST_COMPLETED)
            if self._service is not None or serving.done():
                await serving
        finally:
            serving.cancel()
            stopped.cancel()
            await asyncio.wait([serving])
            for listening in (server, *probes):
                await listening.stop(None)

    async def _serve(
        self,
        load: AbstractAsyncContextManager[Service],
        stopped: "asyncio.Future[Any]",
        server: grpc.aio.Server,
    ) -> None:
        async with load as self._service:
            self._service.description.role = self._role
            self._service.description.protocol = PROTOCOL
            self._service.description.instance_id = uuid.uuid4().hex
            # Without this, each full collection would walk the libraries' objects and stall calls.
            gc.freeze()
            await self._set_health(ready=True)
            log.info("%s ready on %s", self._role, self._address)
            running = asyncio.ensure_future(self._service.keep_running())
            await asyncio.wait([stopped, running], return_when=asyncio.FIRST_COMPLETED)
            await self._set_health(ready=False)
            if running.done():
                await self._health.set(LIVENESS, NOT_SERVING)
            elif self._service.drains_with_others:
                await asyncio.wait([running], timeout=self._settings.shutdown_timeout)
            else:
                await self._drain(self._service, running)
            # The grace period lets the last replies leave. Longer calls are retried on other peers.
            await server.stop(grace=1)
            if not running.cancel():
                running.result()

    async def _drain(self, service: Service, running: "asyncio.Future[None]") -> None:
        deadline = asyncio.get_running_loop().time() + self._settings.shutdown_timeout
        await self._lifecycle.drain(self._settings.shutdown_timeout)
        if service.linger and not running.done():
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await first_of(service.linger(), asyncio.wait([running]))

    def _bind(self) -> grpc.aio.Server:
        server = grpc.aio.server(options=SERVER_OPTIONS)
        (method,) = self._contract.methods
        handler = grpc.stream_stream_rpc_method_handler(
            self._handle,
            message_factory.GetMessageClass(method.input_type).FromString,
            message_factory.GetMessageClass(method.output_type).SerializeToString,
        )
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(self._contract.full_name, {method.name: handler})]
        )
        peer_pb2_grpc.add_PeerServiceServicer_to_server(self, server)  # type: ignore[arg-type]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        peer = peer_pb2.DESCRIPTOR.services_by_name["PeerService"].full_name
        names = [self._contract.full_name, peer, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        try:
            if self._tls:
                server.add_secure_port(self._address, self._tls.server_credentials())
            else:
                server.add_insecure_port(self._address)
        except RuntimeError:
            raise StartupError(f"cannot listen on {self._address}; set another --port") from None
        return server

    def _bind_probes(self) -> list[grpc.aio.Server]:
        """A plaintext health server for Kubernetes, which cannot probe gRPC over TLS."""
        if not self._settings.probe_port:
            return []
        server = grpc.aio.server(options=SERVER_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        address = join_address(self._settings.host, self._settings.probe_port)
        try:
            server.add_insecure_port(address)
        except RuntimeError:
            raise StartupError(f"cannot listen on {address}; set another --probe-port") from None
        return [server]

    async def _check_caller(self, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        if self._tls and not self._tls.admits(context):
            problem = f"The caller's certificate is not for {self._tls.name}."
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)

    async def _set_health(self, *, ready: bool) -> None:
        for name in ("", self._contract.full_name):
            await self._health.set(name, SERVING if ready else NOT_SERVING)

    def _loaded(self) -> Service:
        if self._service is None:
            raise Unavailable(f"The {self._role} is still starting.")
        return self._service

    async def Describe(  # noqa: N802 - the contract's name
        self, request: peer_pb2.DescribeRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> peer_pb2.DescribeResponse:
        await self._check_caller(context)
        try:
            description = self._loaded().current()
            description.MergeFrom(self._loaded().description)
            return description
        except Unavailable as error:
            await status.abort(context, error)

    async def ModelFiles(  # noqa: N802 - the contract's name
        self, request: peer_pb2.ModelFilesRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[peer_pb2.ModelFilesResponse]:
        await self._check_caller(context)
        try:
            paths = self._loaded().model_files
        except Unavailable as error:
            await status.abort(context, error)
        for path in paths:
            for data in chunks(memoryview(await asyncio.to_thread(path.read_bytes))):
                yield peer_pb2.ModelFilesResponse(name=path.name, data=data)

    async def _handle(
        self, requests: AsyncIterator[Any], context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        await self._check_caller(context)
        headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
        request_id.set(headers.get(REQUEST_ID_KEY, ""))
        current_tenant.set(TenantShare.of(headers))
        (method,) = self._contract.methods
        stream, outcome = ServerStream(context), "cancelled"
        caller_closes = CALLER_CLOSES_KEY in headers
        with traces.serving(f"{self._contract.full_name}/{method.name}", headers) as span:
            try:
                with self._lifecycle.working():
                    await self._loaded().handle(stream)
                    outcome = "ok"
                    if caller_closes:
                        await asyncio.sleep(CLOSE_TIMEOUT_S)
                return
            except grpc.aio.InternalError:
                return  # a write to a caller that has just left
            except Exception as failure:
                error = self._reported(failure)
                outcome = error.code
            finally:
                CALLS.labels(method.name, outcome).inc()
                traces.note_outcome(span, outcome)
                log.debug("%s %s", method.name, outcome)
        if caller_closes and stream.can_write and "failure" in method.output_type.fields_by_name:
            response: Any = message_factory.GetMessageClass(method.output_type)
            with suppress(grpc.aio.InternalError):
                await stream.write(response(failure=status.failure_message(error)))
                await asyncio.sleep(CLOSE_TIMEOUT_S)
        await status.abort(context, error)

    def _reported(self, failure: Exception) -> RequestError:
        """The error to send to the caller. An internal error is also logged."""
        if not isinstance(failure, RequestError):
            log.error("a call failed", exc_info=failure)
            return RequestError(f"The {self._role} failed; see its log.")
        if type(failure) is RequestError:
            log.error("%s", failure)
        return failure.detached()
