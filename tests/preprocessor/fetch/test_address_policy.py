"""The policy as a pure function. Nothing here opens a socket."""

import pytest

from chiasm.preprocessor.fetch.address_policy import AddressPolicy
from chiasm.runtime.errors import StartupError

NOT_PUBLIC = [
    *["127.0.0.1", "127.8.8.8", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1"],
    *[
        "169.254.169.254",
        "192.0.0.192",
        "168.63.129.16",
        "224.0.0.1",
        "255.255.255.255",
        "::",
        "::1",
    ],
    *["fe80::1", "fe80::1%eth0", "fd00:ec2::254", "fec0::1", "ff0e::1", "::ffff:127.0.0.1"],
    *["::127.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "2001::1", "not an address"],
]


@pytest.mark.parametrize("address", NOT_PUBLIC)
def test_addresses_that_are_not_public_are_refused(address):
    assert not AddressPolicy().allows_address(address)


@pytest.mark.parametrize("address", ["8.8.8.8", "172.32.0.1", "2606:4700::1", "64:ff9b::808:808"])
def test_public_addresses_are_allowed(address):
    assert AddressPolicy().allows_address(address)


def test_an_operator_allows_only_what_is_named():
    policy = AddressPolicy(["10.1.0.0/16", "Store.Internal"])
    allowed = [a for a in [*NOT_PUBLIC, "10.2.0.1"] if policy.allows_address(a)]
    assert allowed == ["10.1.2.3"]
    assert policy.trusts_host("store.internal.")
    assert not policy.trusts_host("store.internal.example.com")


def test_hosts_can_be_restricted():
    policy = AddressPolicy(only_hosts=["cdn.example.com"])
    assert [policy.allows_host(h) for h in ("CDN.example.com", "example.com")] == [True, False]


def test_a_mistyped_range_is_not_taken_for_a_host_name():
    with pytest.raises(StartupError, match=r"10\.0\.0/8"):
        AddressPolicy(["10.0.0/8"])
