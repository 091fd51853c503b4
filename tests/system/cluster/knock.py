"""Runs in a pod. Says whether each service, and Redis, lets it in with what that pod has."""

import os
import sys
from pathlib import Path

import grpc
import redis

from chiasm.wire.v1.peer_pb2 import DescribeRequest
from chiasm.wire.v1.peer_pb2_grpc import PeerServiceStub

own = [Path("/etc/chiasm/peers", name) for name in ("tls.key", "tls.crt")]
credentials = grpc.ssl_channel_credentials(
    sys.argv[1].encode(), *(path.read_bytes() for path in own if path.exists())
)
for address in ("chiasm-preprocessor:8001", "chiasm-encoder:8002", "chiasm-decoder:8003"):
    name = [("grpc.ssl_target_name_override", "chiasm")]
    with grpc.secure_channel(address, credentials, name) as channel:
        call = PeerServiceStub(channel).Describe.future(DescribeRequest(), timeout=10)
        print("out" if call.exception() else "in")
try:
    password = os.environ.get("CHIASM_REDIS_PASSWORD")
    redis.Redis("chiasm-redis", password=password, socket_timeout=10, retry=None).get("a")
    print("in")
except redis.RedisError:
    print("out")
