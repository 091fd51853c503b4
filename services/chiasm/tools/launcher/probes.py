"""How `chiasm serve` asks its services whether they are alive and ready."""

import ssl
from http.client import HTTPConnection, HTTPException, HTTPSConnection

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from chiasm.tools.launcher.settings import ServeSettings

LOOPBACK = "127.0.0.1"
PROBE_TIMEOUT_S = 1


def reachable_host(host: str) -> str:
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)


def is_serving(port: int, service: str) -> bool:
    with grpc.insecure_channel(f"{LOOPBACK}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(  # type: ignore[attr-defined]
                health_pb2.HealthCheckRequest(service=service), timeout=PROBE_TIMEOUT_S
            )
        except grpc.RpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)


def gateway_answers(settings: ServeSettings, path: str) -> bool:
    host, port = reachable_host(settings.host), settings.probe_port or settings.port
    connection = HTTPConnection(host, port, timeout=PROBE_TIMEOUT_S)
    if settings.ssl_certfile and not settings.probe_port:
        # It is our own child, its certificate is for a public name, and nothing secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection(host, port, timeout=PROBE_TIMEOUT_S, context=context)
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
