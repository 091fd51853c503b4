"""Who may call the API: the file of --tenants, and the plain keys of --api-key."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from chiasm.gateway.settings import GatewayOptions
from chiasm.runtime.digest import digest
from chiasm.runtime.tenancy import DEFAULT_SHARE, TenantShare
from chiasm.runtime.watched import Watched

Name = Annotated[
    str, StringConstraints(strip_whitespace=True, pattern=r"^[!-~]([ -~]{0,61}[!-~])?$")
]
Key = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[!-~][ -~]*$")]
# Replacements for pydantic's messages, which do not say how to fix the file.
ADVICE = {
    "string_type": "it must be text; put it in quotes",
    "string_pattern_mismatch": "it must be printable ASCII, and a name at most 63 characters",
    "model_type": "it must hold fields, as `name: value`",
}
# What editors and chat windows put in a file, and nobody sees.
SLIPS = {
    rb"^ *\t": "is indented with a tab, where YAML takes only spaces",
    "\N{NO-BREAK SPACE}".encode(): "has a non-breaking space; type a plain one",
    rb"^(\xef\xbb\xbf)?```": "is a code fence; take it out",
}


@dataclass(frozen=True)
class Tenant:
    share: TenantShare = DEFAULT_SHARE
    max_requests: int | None = None
    cache_group: str = ""  # empty where there are no tenants to keep apart

    def salt(self, clients_salt: str) -> str:
        """The cache salt for a request. No client's salt can produce another group's."""
        return digest(self.cache_group, clients_salt).hex() if self.cache_group else clients_salt


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    name: Name
    keys: list[Key]
    weight: float = Field(1, ge=0.001, le=1000)
    max_requests: int | None = Field(None, gt=0)
    shares_cache_with: list[Name] | None = None


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tenants: list[_Entry]


class _Loader(yaml.CSafeLoader):
    """Refuses duplicate fields. It builds on libyaml, which also reads JSON indented with tabs."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        if len({str(key.value) for key, _ in node.value}) < len(node.value):
            raise ValueError(f"the entry at line {node.start_mark.line + 1} has a field twice")
        return super().construct_mapping(node, deep)


class Keys:
    """Maps API keys to tenants. Look-ups go by digest, so their timing reveals nothing of a key."""

    def __init__(self, keys: Iterable[tuple[str, Tenant]]) -> None:
        self._tenants = {digest(key): tenant for key, tenant in keys}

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


def parse_tenants(file: bytes, plain_keys: Sequence[str] = ()) -> Keys:
    """Parses the --tenants file. Raises ValueError, whose message quotes no key."""
    entries = _read_entries(file)
    if plain_keys:
        entries.append(_Entry.model_construct(name=DEFAULT_SHARE.name, keys=list(plain_keys)))
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            raise ValueError(f"two tenants are named {name}; --api-key's is named default")
    groups = _cache_groups(entries)
    tenants: dict[str, Tenant] = {}
    for entry in entries:
        group = "\n".join(sorted(groups[entry.name]))
        tenant = Tenant(TenantShare(entry.name, entry.weight), entry.max_requests, group)
        for key in entry.keys:
            if (other := tenants.setdefault(key, tenant)) != tenant:
                raise ValueError(f"{other.share.name} and {entry.name} have the same key")
    return Keys(tenants.items())


def _read_entries(file: bytes) -> list[_Entry]:
    try:
        return _File.model_validate(yaml.load(file, _Loader)).tenants
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"line {line} is not YAML or JSON ({error.context or error.problem})"
    except yaml.YAMLError:
        raise ValueError("it is not UTF-8 text") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file, which needs `tenants:`"
        problem = f"{place}: {ADVICE.get(first['type'], first['msg'])}"
    for pattern, advice in SLIPS.items():
        if found := re.search(pattern, file, re.MULTILINE):
            line = file.count(b"\n", 0, found.start()) + 1
            problem += f"; line {line} {advice}"
    raise ValueError(problem)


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
