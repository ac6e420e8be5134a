"""Direct lines between the ranks of one host.

Unix sockets carry the few bytes that order accesses to shared memory. A system call is a memory
barrier on every processor, a waiting rank sleeps, and a dead one shows at once as end-of-file.
"""

import os
import secrets
import select
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

_ADDRESS = struct.Struct("96s32si")  # host, socket name, process id
_CREDENTIALS = struct.Struct("iii")  # process, user, group


def _identity() -> bytes:
    """Equal for processes that can reach each other's abstract sockets and see each other's ids."""
    if sys.platform != "linux":
        return b""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    spaces = [os.stat(f"/proc/self/ns/{name}").st_ino for name in ("net", "pid")]
    return f"{boot}{spaces}{os.getuid()}".encode()


class Host:
    """A connection to every other rank of this host, by world rank."""

    def __init__(self, rank: int, share: Callable[[bytes], list[bytes]]) -> None:
        self.lines: dict[int, socket.socket] = {}
        identity, name = _identity(), secrets.token_hex(16).encode()
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            if identity:
                listener.bind(b"\0shoal-" + name)
                listener.listen(socket.SOMAXCONN)
            mine = _ADDRESS.pack(identity, name, os.getpid())
            addresses = [_ADDRESS.unpack(address) for address in share(mine)]
            self.hosts: list[object] = [
                host if any(host) else other for other, (host, *_) in enumerate(addresses)
            ]
            local = [other for other, host in enumerate(self.hosts) if host == self.hosts[rank]]
            for lower in local[: local.index(rank)]:
                self.lines[lower] = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                self.lines[lower].connect(b"\0shoal-" + addresses[lower][1])
            share(b"\0")  # everyone has connected, so accepting cannot wait for ever
            expected = {addresses[other][2]: other for other in local if other > rank}
            while expected:
                line, _ = listener.accept()
                # Anyone on the host can connect, but only the job's own processes are kept.
                peer = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if (pid := _CREDENTIALS.unpack(peer)[0]) in expected:
                    self.lines[expected.pop(pid)] = line
                else:
                    line.close()

    def joins_any(self, ranks: Sequence[int]) -> bool:
        """Whether some of these ranks share a host, and all can have shared memory."""
        hosts = [self.hosts[rank] for rank in ranks]
        return len(set(hosts)) < len(hosts) and all(isinstance(each, bytes) for each in hosts)


def receive(line: socket.socket, ours: bytes, timeout: float) -> tuple[bytes, list[int]]:
    """A message with the length and first byte of `ours`, and the files sent with it.

    Raises TimeoutError or ConnectionError.
    """
    waiting = select.poll()
    waiting.register(line, select.POLLIN)
    if not waiting.poll(min(timeout * 1000, 2**31 - 1)):
        raise TimeoutError
    message, files, _, _ = socket.recv_fds(line, len(ours) + 1, 1)
    if len(message) != len(ours) or message[0] != ours[0]:
        line.shutdown(socket.SHUT_RDWR)  # nothing more on this line can be trusted
        raise ConnectionError
    return message, files
