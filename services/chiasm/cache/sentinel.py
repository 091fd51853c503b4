"""Asks Redis Sentinel for the address of the current primary."""

from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from redis.asyncio import Sentinel
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError

from chiasm.runtime.errors import StartupError

SCHEMES = ("redis+sentinel://", "rediss+sentinel://")
USUAL_PORT = 26379


async def primary_url(url: str, timeout_s: float) -> str:
    """Resolves a Sentinel URL to the primary's plain Redis URL.

    `url` is SCHEME://[USER:PASSWORD@]HOST:PORT,HOST:PORT/NAME[/DB][?sentinel_password=WORD].
    """
    scheme, _, rest = url.partition("+sentinel://")
    place, _, query = rest.partition("?")
    authority, _, path = place.partition("/")
    user, at, hosts = authority.rpartition("@")
    name, _, database = path.partition("/")
    try:
        parts = [urlsplit(f"//{host}") for host in hosts.split(",")]
        addresses = [(part.hostname or "", part.port or USUAL_PORT) for part in parts]
    except ValueError:
        addresses = []
    if not (name and addresses and all(host for host, _ in addresses)):
        raise StartupError("--redis-url must look like redis+sentinel://HOST:PORT,HOST:PORT/NAME")
    options = dict(parse_qsl(query))
    own: dict[str, object] = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
    own |= {"password": options.pop("sentinel_password", None), "retry": Retry(NoBackoff(), 0)}
    if scheme == "rediss":
        own |= {"ssl": True} | {key: options[key] for key in options if key.startswith("ssl_")}
    sentinel = Sentinel(addresses, sentinel_kwargs=own)
    try:
        host, port = await sentinel.discover_master(unquote(name))
    except RedisConnectionError:  # its message would show the connections' settings
        raise RedisConnectionError(f"no Sentinel answers with a primary named {name}") from None
    finally:
        for client in sentinel.sentinels:
            await client.aclose()
    host = f"[{host}]" if ":" in host else host
    return f"{scheme}://{user}{at}{host}:{port}/{database}?{urlencode(options)}"
