"""Mutual TLS between the services. They are dialled by address, so all use one name."""

import ssl
from typing import Any, NamedTuple

import grpc

from chiasm.runtime.settings import Settings
from chiasm.runtime.watched import Watched

FILES = ("tls.crt", "tls.key", "ca.crt")  # as in a Kubernetes Secret


class _Credentials(NamedTuple):
    server: grpc.ServerCertificateConfiguration
    client: grpc.ChannelCredentials


class PeerTls:
    """Credentials that follow the files on disk. A change affects only new connections."""

    def __init__(self, settings: Settings) -> None:
        assert settings.peer_tls_dir
        self.name = settings.peer_tls_name
        self._paths = [settings.peer_tls_dir / name for name in FILES]
        self._files = Watched("peer-tls-dir", self._paths, self._parse)

    @classmethod
    def of(cls, settings: Settings) -> "PeerTls | None":
        return cls(settings) if settings.peer_tls_dir else None

    def client_credentials(self) -> grpc.ChannelCredentials:
        """The current credentials, which are the same object until the files change."""
        return self._files.current().client

    def server_credentials(self) -> grpc.ServerCredentials:
        def newest() -> grpc.ServerCertificateConfiguration:
            return self._files.current().server

        return grpc.dynamic_ssl_server_credentials(newest(), newest, True)

    def admits(self, context: grpc.aio.ServicerContext[Any, Any]) -> bool:
        """Whether the caller's certificate has our name. The CA may also sign for others."""
        return self.name.encode() in (context.peer_identities() or ())

    def _parse(self, certificate: bytes, key: bytes, authority: bytes) -> _Credentials:
        # Check the files with ssl: gRPC accepts any bytes, then fails each connection silently.
        check = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            check.load_cert_chain(self._paths[0], self._paths[1], password="")
            check.load_verify_locations(self._paths[2])
        except ssl.SSLError as error:
            problem = f"the files must be PEM, and the key the certificate's ({error.reason})"
            raise ValueError(problem) from None
        return _Credentials(
            grpc.ssl_server_certificate_configuration([(key, certificate)], authority),
            grpc.ssl_channel_credentials(authority, key, certificate),
        )
