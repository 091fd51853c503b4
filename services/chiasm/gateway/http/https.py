"""The gateway's certificate."""

import ssl

from chiasm.gateway.settings import GatewayOptions
from chiasm.runtime.errors import StartupError
from chiasm.runtime.watched import Watched


def https_context(options: GatewayOptions) -> Watched[ssl.SSLContext] | None:
    certificate, key, authorities = options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs
    if not certificate:
        if key or authorities or options.ssl_cert_reqs or options.ssl_ciphers:
            raise StartupError("the other --ssl flags need --ssl-certfile")
        return None
    if options.ssl_cert_reqs and not authorities:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs")

    def load(*_: bytes) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # The empty password stops OpenSSL from prompting for one.
        context.load_cert_chain(certificate, key, password="")
        context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
        if authorities:
            context.load_verify_locations(authorities)
        if options.ssl_ciphers:
            context.set_ciphers(options.ssl_ciphers)
        return context

    return Watched("ssl-certfile", [path for path in (certificate, key, authorities) if path], load)
