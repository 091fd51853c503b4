"""Which hosts and addresses media may be fetched from."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from chiasm.runtime.errors import StartupError

NAT64 = IPv6Network("64:ff9b::/96")
GLOBAL_UNICAST = IPv6Network("2000::/3")
# Not public, though some releases of Python say so: protocol assignments, and Azure's host agent.
NEVER_PUBLIC = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))


class AddressPolicy:
    def __init__(self, allowed_private: Iterable[str] = (), only_hosts: Iterable[str] = ()) -> None:
        self._only_hosts = {_canonical(host) for host in only_hosts}
        self._trusted_hosts: set[str] = set()
        self._networks: list[IPv4Network | IPv6Network] = []
        for entry in allowed_private:
            try:
                self._networks.append(ip_network(entry, strict=False))
            except ValueError:
                if set(entry) & set("/:*"):
                    raise StartupError(
                        f"--allowed-private-hosts: {entry} is no host name, address or CIDR range"
                    ) from None
                self._trusted_hosts.add(_canonical(entry))

    def allows_host(self, host: str) -> bool:
        return not self._only_hosts or _canonical(host) in self._only_hosts

    def trusts_host(self, host: str) -> bool:
        """Whether the host may resolve to any address."""
        return _canonical(host) in self._trusted_hosts

    def allows_address(self, text: str) -> bool:
        try:
            address = _final_destination(ip_address(text))
        except ValueError:
            return False
        if any(address in network for network in self._networks):
            return True
        if isinstance(address, IPv6Address):
            return address.is_global and address in GLOBAL_UNICAST
        return (
            address.is_global
            and not address.is_multicast
            and not any(address in network for network in NEVER_PUBLIC)
        )


def _canonical(host: str) -> str:
    return host.lower().rstrip(".")


def _final_destination(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """The IPv4 address inside a mapped, NAT64 or 6to4 address; any other address as it is."""
    if isinstance(address, IPv4Address):
        return address
    if address in NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address
