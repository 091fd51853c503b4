"""Gets a file's bytes from its URL. Errors name the host, never the path or the query."""

import asyncio
import socket
import string
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from chiasm import __version__
from chiasm.preprocessor.fetch.address_policy import AddressPolicy
from chiasm.preprocessor.fetch.data_url import is_data_url, read_data_url
from chiasm.preprocessor.settings import PreprocessorOptions
from chiasm.runtime.budget import Lease
from chiasm.runtime.concurrency import in_thread_if_large
from chiasm.runtime.errors import InvalidRequest, TooLarge

MAX_URL_BYTES = 16384
REDIRECTS = (301, 302, 303, 307, 308)
REFUSED = "the address is not public"
UNESCAPED = "".join(set(string.punctuation) - set('"<>'))


class Fetcher:
    def __init__(
        self,
        options: PreprocessorOptions,
        policy: AddressPolicy,
        guarded: aiohttp.ClientSession,
        trusting: aiohttp.ClientSession,
    ) -> None:
        self._options = options
        self._policy = policy
        self._guarded = guarded
        self._trusting = trusting

    @classmethod
    @asynccontextmanager
    async def open(cls, options: PreprocessorOptions) -> AsyncIterator["Fetcher"]:
        policy = AddressPolicy(options.allowed_private_hosts, options.allowed_media_domains)

        def guarded_socket(candidate: Any) -> socket.socket:
            # This sees the address about to be connected to, so DNS rebinding cannot get past it.
            family, kind, protocol, _, address = candidate
            if not policy.allows_address(address[0]):
                raise PermissionError(REFUSED)
            return socket.socket(family, kind, protocol)

        async with _session(guarded_socket) as guarded, _session(None) as trusting:
            yield cls(options, policy, guarded, trusting)

    async def read(self, url: memoryview, max_bytes: int, lease: Lease) -> bytes:
        """Returns the file at the URL, and adds its size to `lease`."""
        if is_data_url(url):
            lease.grow(len(url) * 3 // 4)
            file = await in_thread_if_large(len(url), read_data_url, url)
            check_size(len(file), max_bytes)
            return file
        if len(url) > MAX_URL_BYTES:
            raise _invalid_url()
        timeout_s = self._options.fetch_timeout
        try:
            async with asyncio.timeout(timeout_s):
                return await self._follow(str(url, "utf-8", "replace").strip(), max_bytes, lease)
        except TimeoutError:
            raise _failed(f"it took longer than {timeout_s:g} seconds") from None

    async def _follow(self, location: str, max_bytes: int, lease: Lease) -> bytes:
        for _ in range(self._options.max_redirects + 1):
            url = _parse(location)
            host = url.host or ""
            if not self._policy.allows_host(host):
                raise _forbidden(f"{host} is not in this server's --allowed-media-domains")
            session = self._trusting if self._policy.trusts_host(host) else self._guarded
            try:
                async with session.get(url, allow_redirects=False) as response:
                    if response.status in REDIRECTS and "Location" in response.headers:
                        location = urljoin(str(url), response.headers["Location"])
                        continue
                    if response.status != 200:
                        raise _failed(f"{host} answered with status {response.status}")
                    return await _read_body(response, max_bytes, lease)
            except (aiohttp.ClientError, ValueError) as error:
                # Match the text: aiohttp merges the errors of a host's addresses into one OSError.
                if REFUSED in str(getattr(error, "os_error", "")):
                    raise _forbidden(
                        f"{host} is a private, loopback or link-local address, "
                        "and is not in this server's --allowed-private-hosts"
                    ) from None
                raise _failed(f"{host} {_describe(error)}") from None
        raise _failed(f"it redirects more than {self._options.max_redirects} times")


def _session(socket_factory: Callable[[Any], socket.socket] | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # No limit here: the service bounds its requests, and each request its fetches.
        connector=aiohttp.TCPConnector(socket_factory=socket_factory, limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),  # one client's cookies must not serve another
        headers={"User-Agent": f"Chiasm/{__version__}", "Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(),
    )


def _parse(location: str) -> URL:
    """Parses a URL, escaping only what cannot be sent. yarl alone would normalise the path and
    query, which breaks the signature of a presigned URL."""
    try:
        parts, checked = urlsplit(location), URL(location)
        if parts.scheme not in ("http", "https") or not checked.host:
            raise _invalid_url()
        query = f"?{parts.query}" if parts.query else ""
        target = quote(parts.path + query, UNESCAPED)
        return URL(f"{parts.scheme}://{checked.raw_authority}{target}", encoded=True)
    except ValueError:
        raise _invalid_url() from None


async def _read_body(response: aiohttp.ClientResponse, max_bytes: int, lease: Lease) -> bytes:
    check_size(response.content_length or 0, max_bytes)
    pieces, num_bytes = [], 0
    async for piece in response.content.iter_any():
        num_bytes += len(piece)
        check_size(num_bytes, max_bytes)
        lease.grow(len(piece))
        pieces.append(piece)
    return b"".join(pieces)


def check_size(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        raise TooLarge(
            f"The file is over the limit of {max_bytes:,} bytes.", code="media_too_large"
        )


def _describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "is not a known host"
    if isinstance(error, aiohttp.ClientSSLError):
        return "failed the TLS handshake or its certificate check"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "did not accept a connection"
    return "sent a broken or incomplete answer"


def _invalid_url() -> InvalidRequest:
    return InvalidRequest(
        "Give an http(s) URL, or a data URL such as data:image/jpeg;base64,...",
        code="invalid_media_url",
    )


def _forbidden(reason: str) -> InvalidRequest:
    return InvalidRequest(f"The URL was not fetched: {reason}.", code="media_url_forbidden")


def _failed(reason: str) -> InvalidRequest:
    return InvalidRequest(f"The URL could not be fetched: {reason}.", code="media_fetch_failed")
