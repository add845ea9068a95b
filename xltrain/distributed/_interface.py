"""Tells gloo which network interface reaches the other hosts.

Gloo listens at the address of its host's name. Debian and Ubuntu give that name 127.0.1.1, which others cannot call.
"""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import sys
from pathlib import Path
from typing import Any

from xltrain.errors import ConfigError

_VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = {"darwin": 0xC0206921}.get(sys.platform, 0x8915)


def choose_interface(store: Any, rank: int, world_size: int) -> None:
    """Set gloo's variable, where the user has not and the host's name would not serve. All ranks call it."""
    if os.environ.get("LOCAL_WORLD_SIZE") == str(world_size):
        return
    address = _own_address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", address)
    if _VARIABLE in os.environ or not _is_loopback(_address_of_own_name()):
        return
    if _is_loopback(address):
        # This is the first host, whose way to itself says nothing. Its way to any other host does.
        theirs = (store.get(f"address/{other}").decode() for other in range(world_size))
        other_host = next((each for each in theirs if not _is_loopback(each)), None)
        if other_host is None:
            return
        address = _own_address_towards(other_host)
    os.environ[_VARIABLE] = _interface_with(address)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _address_of_own_name() -> str:
    """Gloo takes the first that it can listen at, and loopback if there is none."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return str(address[0])
    return "127.0.0.1"


def _own_address_towards(host: str) -> str:
    """Connecting a UDP socket looks up the route, and sends nothing."""
    for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0]).partition("%")[0]
    raise ConfigError(f"This host has no route to {host}, where another process of the run is. Check MASTER_ADDR.")


def _interface_with(address: str) -> str:
    name = _interfaces().get(ipaddress.ip_address(address).packed)
    if name is None:
        raise ConfigError(
            f"The name {socket.gethostname()} stands for a loopback address here, so other hosts cannot call this one "
            f"by it. Set {_VARIABLE} to the network interface that has the address {address}."
        )
    return name


def _interfaces() -> dict[bytes, str]:
    """This host's interfaces, by address."""
    names = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no IPv4 address.
                names[fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(64, b"\0"))[20:24]] = name
    with contextlib.suppress(OSError):
        for address, *_, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            names[bytes.fromhex(address)] = name
    return names
