"""From the name in a request to the variants that may serve it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from chiasm.gateway.fleet.variant import Variant
from chiasm.gateway.tenants import Tenant
from chiasm.runtime.digest import digest
from chiasm.runtime.errors import InvalidRequest, NotFound, Unavailable

MAX_NAMES_TOLD = 50
# A conversation is known by this many parts of its first message, and by these ends of each.
MAX_KEY_PARTS, KEY_END_CHARS = 64, 4096
# Fields of a message that clients change from turn to turn.
UNSTABLE_FIELDS = ("type", "role", "id", "status", "detail", "cache_control")


class Router:
    def __init__(self, only: Variant | None = None) -> None:
        """`only` is the model of a gateway without --models."""
        self._only = only
        self.update([only] if only else [], [])

    def update(self, listed: Sequence[Variant], outgoing: Sequence[Variant]) -> None:
        self.variants = listed
        self._by_name: dict[str, list[Variant]] = {}
        for variant in listed:
            for name in variant.listed.names:
                self._by_name.setdefault(name, []).append(variant)
        for variant in outgoing:
            for name in self._by_name.keys() & variant.listed.names:
                self._by_name[name].append(variant)

    @property
    def has_several(self) -> bool:
        return len(self.variants) > 1

    def names(self, tenant: Tenant) -> list[str]:
        """The models and then the adapters that the tenant may use."""
        adapters = (name for variant in self.variants for name in _adapters(variant))
        return list(filter(tenant.may_use, dict.fromkeys([*self._by_name, *adapters])))

    def find(self, asked: str, tenant: Tenant) -> tuple[str, list[Variant]]:
        """The name and its variants. A request that names no model gets the first."""
        name = asked or next(filter(tenant.may_use, self._by_name), "")
        name = name or next(iter(self.names(tenant)), "")
        if tenant.may_use(name):
            if variants := self._by_name.get(name):
                return name, variants
            if variants := [v for v in self.variants if name in _adapters(v)]:
                return name, variants
        known = f"This server has {', '.join(self.names(tenant)[:MAX_NAMES_TOLD]) or 'none'}."
        if self._only and tenant.may_use(name) and not self._only.loaded().model.knows_all_adapters:
            problem = f"No decoder that is ready has {name[:100]!r}, but one that is starting may."
            raise Unavailable(f"{problem} {known}", "model")
        raise NotFound(
            f"The model {name[:100]!r} does not exist. {known}", "model", "model_not_found"
        )

    def ranked(self, name: str, variants: Sequence[Variant], key: bytes) -> list[Variant]:
        """The ready variants first, by weighted rendezvous hashing. Every gateway gives a key the
        same order, and a higher weight moves keys only towards its own variant."""
        if name not in self._by_name and len({variant.owner.model for variant in variants}) > 1:
            raise InvalidRequest(f"Several models have an adapter named {name}.", "model")

        def place(variant: Variant) -> tuple[bool, bool, bool, float]:
            weight = variant.listed.weight if variant in self.variants else 0
            draw = (int.from_bytes(digest(key, variant.listed.id)[:6]) + 1) / 2**48
            standing = (not variant.is_ready, not variant.has_decoder, not weight)
            return *standing, -math.log(draw) / (weight or 1)

        return sorted(variants, key=place)


def conversation_key(body: Mapping[str, Any]) -> bytes:
    """What every turn of a conversation has in common, in any of the APIs: the client's own key, or
    else the first message of the user."""
    start = body.get("prompt_cache_key") or body.get("messages") or body.get("input")
    if isinstance(start, list):
        start = next((m for m in start if isinstance(m, dict) and m.get("role") == "user"), start)
    texts = _texts(start or [body.get(name) for name in ("prompt", "query", "queries")])
    parts = (text for _, text in zip(range(MAX_KEY_PARTS), texts, strict=False))
    return digest(*(f"{len(t)}{t[:KEY_END_CHARS]}{t[-KEY_END_CHARS:]}" for t in parts))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [value[name] for name in sorted(value) if name not in UNSTABLE_FIELDS]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)


def _adapters(variant: Variant) -> Sequence[str]:
    return variant.pipeline.model.adapters if variant.pipeline else ()
