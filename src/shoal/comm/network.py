"""Which address and interface this host is reached on."""

import ipaddress
import os
import socket
from datetime import timedelta

import psutil
from torch.distributed import TCPStore

LOOPBACK = "127.0.0.1"


def address_toward(host: str) -> str:
    """This host's address on the route to `host`. Nothing is sent."""
    family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def listen(address: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def interface_environment(address: str) -> dict[str, str]:
    """Puts Gloo on the interface with this address, unless the user has named one.

    Gloo would go by the host's name, which often resolves to the wrong one. NCCL chooses well
    among networks, so it is only kept off them when the job has one host.
    """
    wanted = LOOPBACK if is_loopback(address) else address
    interfaces = psutil.net_if_addrs()
    found = [
        name for name in interfaces if any(each.address == wanted for each in interfaces[name])
    ]
    names = ["GLOO_SOCKET_IFNAME"] + ["NCCL_SOCKET_IFNAME"] * is_loopback(address)
    return {name: os.environ.get(name, found[0]) for name in names if found}


def host_store(address: str, port: int = 0, timeout: timedelta = timedelta(minutes=5)) -> TCPStore:
    """A store that listens on `address` alone. Left to itself, it listens on every interface."""
    listener = listen(address, port)
    port = listener.getsockname()[1]
    return TCPStore(
        address, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach()
    )
