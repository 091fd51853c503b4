"""What this process may use of its machine."""

import itertools
import math
import os
import random
import resource
import socket
from collections.abc import Container
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from chiasm.runtime.errors import StartupError

CGROUP = Path("/sys/fs/cgroup")
QUIET_PORTS = range(10000, 29000)  # below those that the kernel, Kubernetes and torch hand out

_port_numbers = itertools.count(random.randrange(len(QUIET_PORTS)))


def num_cores() -> int:
    """The usable cores, within a container's CPU limit: more threads would be throttled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        try:
            quota, period = map(int, " ".join((CGROUP / f).read_text() for f in files).split())
        except (OSError, ValueError):  # no such cgroup, or "max"
            continue
        if quota > 0:
            return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def raise_open_file_limit() -> None:
    """Raises the soft limit, often 1,024: each connection and staged embedding is a file."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # some systems name a hard limit that they will not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def installed_version(package: str) -> str:
    """The package's version, or an empty string if it is not installed."""
    try:
        return version(package)
    except PackageNotFoundError:
        return ""


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(
            (host, port), family=family, backlog=2048, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise StartupError(
            f"cannot listen on {host}:{port} ({reason.lower()}); set another --port or --host"
        ) from None


def free_port(reserved: Container[int | None] = ()) -> int:
    """A port for a process that has yet to start. Left to choose, the kernel may give one out
    twice, or to someone else meanwhile. `reserved` are other ports that will be listened on."""
    for _ in QUIET_PORTS:
        port = QUIET_PORTS[next(_port_numbers) % len(QUIET_PORTS)]
        if port in reserved:
            continue
        with suppress(StartupError), listen("127.0.0.1", port):
            return port
    raise StartupError(f"no port from {QUIET_PORTS[0]} to {QUIET_PORTS[-1]} is free")


def free_ports(count: int, reserved: Container[int | None] = ()) -> int:
    """Finds `count` free ports in a row, and returns the first."""
    while True:
        first, *others = (free_port(reserved) for _ in range(count))
        if others == list(range(first + 1, first + count)):
            return first
