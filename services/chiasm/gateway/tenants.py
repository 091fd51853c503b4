"""Who may call the API: the file of --tenants, and the plain keys of --api-key."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ByteSize, ConfigDict, Field, StringConstraints

from chiasm.gateway.settings import GatewayOptions
from chiasm.runtime.digest import digest
from chiasm.runtime.tenancy import DEFAULT_SHARE, TenantShare
from chiasm.runtime.watched import Watched
from chiasm.runtime.yaml_files import parse_yaml

Name = Annotated[
    str, StringConstraints(strip_whitespace=True, pattern=r"^[!-~]([ -~]{0,61}[!-~])?$")
]
Key = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[!-~][ -~]*$")]


@dataclass(frozen=True)
class Tenant:
    share: TenantShare = DEFAULT_SHARE
    max_requests: int | None = None
    cache_group: str = ""  # empty where there are no tenants to keep apart
    models: frozenset[str] | None = None  # the names that it may use; None for all
    max_storage_bytes: int | None = None

    def quota(self, options: GatewayOptions) -> int:
        own = self.max_storage_bytes
        return int(options.max_storage_bytes if own is None else own)

    def may_use(self, name: str) -> bool:
        return self.models is None or name in self.models

    def salt(self, clients_salt: str) -> str:
        """The cache salt for a request. No client's salt can produce another group's."""
        return digest(self.cache_group, clients_salt).hex() if self.cache_group else clients_salt


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    name: Name
    keys: list[Key]
    weight: float = Field(1, ge=0.001, le=1000)
    max_requests: int | None = Field(None, gt=0)
    max_storage_bytes: ByteSize | None = None
    shares_cache_with: list[Name] | None = None
    models: list[str] = []  # not optional: an empty `models:` must not open them all


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tenants: list[_Entry]


class Keys:
    """Maps API keys to tenants. Look-ups go by digest, so their timing reveals nothing of a key."""

    def __init__(self, keys: Iterable[tuple[str, Tenant]]) -> None:
        self._tenants = {digest(key): tenant for key, tenant in keys}
        self.by_name = {tenant.share.name: tenant for tenant in self._tenants.values()}

    def find(self, key: bytes) -> Tenant | None:
        return self._tenants.get(digest(key))


class Tenants:
    def __init__(self, options: GatewayOptions) -> None:
        self._plain = Keys((key, Tenant()) for key in options.api_key)
        self._file = options.tenants and Watched(
            "tenants", [options.tenants], lambda file: parse_tenants(file, options.api_key)
        )

    def find(self, key: bytes) -> Tenant | None:
        return (self._file.current() if self._file else self._plain).find(key)

    def named(self, name: str) -> Tenant | None:
        """None for a tenant that has no key here."""
        if self._file:
            return self._file.current().by_name.get(name)
        return Tenant() if name == DEFAULT_SHARE.name else None


def parse_tenants(file: bytes, plain_keys: Sequence[str] = ()) -> Keys:
    """Parses the --tenants file. Raises ValueError, whose message quotes no key."""
    entries = parse_yaml(file, _File).tenants
    if plain_keys:
        entries.append(_Entry.model_construct(name=DEFAULT_SHARE.name, keys=list(plain_keys)))
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            raise ValueError(f"two tenants are named {name}; --api-key's is named default")
    groups = _cache_groups(entries)
    tenants: dict[str, Tenant] = {}
    for entry in entries:
        group = "\n".join(sorted(groups[entry.name]))
        models = frozenset(entry.models) if "models" in entry.model_fields_set else None
        share = TenantShare(entry.name, entry.weight)
        tenant = Tenant(share, entry.max_requests, group, models, entry.max_storage_bytes)
        for key in entry.keys:
            if (other := tenants.setdefault(key, tenant)) != tenant:
                raise ValueError(f"{other.share.name} and {entry.name} have the same key")
    return Keys(tenants.items())


def _cache_groups(entries: Sequence[_Entry]) -> dict[str, set[str]]:
    """Maps each tenant to those that share its cache, itself included.

    Either tenant of a pair may name the other. Every pair in a group must be named, so that nobody
    shares a cache through a third tenant unawares.
    """
    groups = {entry.name: {entry.name} for entry in entries}
    for entry in entries:
        for other in entry.shares_cache_with or ():
            if other not in groups:
                raise ValueError(f"{entry.name} shares its cache with {other}, which is no tenant")
            groups[entry.name].add(other)
            groups[other].add(entry.name)
    for name, group in groups.items():
        for member in group:
            if strangers := groups[member] - group:
                raise ValueError(
                    f"{name} would share a cache with {min(strangers)} through {member}; "
                    "say so in shares_cache_with, or part them"
                )
    return groups
