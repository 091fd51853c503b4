"""One replica of a service, as its callers know it."""

from typing import Any, Literal

import grpc

from chiasm.runtime.concurrency import InFlight
from chiasm.wire.rpc.options import CLIENT_OPTIONS
from chiasm.wire.rpc.speed import SpeedAverage
from chiasm.wire.rpc.streams import ClientStream
from chiasm.wire.rpc.tls import PeerTls
from chiasm.wire.v1 import peer_pb2, peer_pb2_grpc

DESCRIBE_TIMEOUT_S = 10


class Peer:
    def __init__(self, address: str, tls: PeerTls | None = None) -> None:
        self.address = address
        self._tls = tls
        self._open_channel()
        self.speed = SpeedAverage()
        self.streams: set[ClientStream[Any, Any]] = set()  # the calls that are open now
        self.state: Literal["ready", "down", "mismatched"] = "down"
        self.description = peer_pb2.DescribeResponse()
        self.calls = InFlight()

    def _open_channel(self) -> None:
        self._stubs: dict[type, Any] = {}
        if not self._tls:
            self.channel = grpc.aio.insecure_channel(self.address, options=CLIENT_OPTIONS)
            return
        self._credentials = self._tls.client_credentials()
        options = [*CLIENT_OPTIONS, ("grpc.ssl_target_name_override", self._tls.name)]
        self.channel = grpc.aio.secure_channel(self.address, self._credentials, options)

    async def renew_credentials(self) -> None:
        """Reopens the channel if the certificate has changed, since a channel cannot swap it."""
        if self._tls and self._credentials is not self._tls.client_credentials():
            old = self.channel
            self._open_channel()
            await old.close()

    def stub(self, kind: type) -> Any:
        if kind not in self._stubs:
            self._stubs[kind] = kind(self.channel)
        return self._stubs[kind]

    async def describe(self) -> peer_pb2.DescribeResponse:
        call = self.stub(peer_pb2_grpc.PeerServiceStub).Describe
        description: peer_pb2.DescribeResponse = await call(
            peer_pb2.DescribeRequest(), timeout=DESCRIBE_TIMEOUT_S
        )
        return description

    async def retire(self) -> None:
        """Closes the channel of a peer that is no longer listed, once its calls have ended."""
        await self.calls.idle.wait()
        await self.channel.close()
