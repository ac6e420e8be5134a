"""Starts a launcher on each host of a hostfile.

The job travels as JSON on standard input, so no shell sees an argument, and `ps` shows no secret.
That input stays open: a line on it is a signal to pass on, and its end stops the host's ranks.
"""

import json
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shoal.errors import ConfigError, JobError, ShoalError
from shoal.launcher.hostfile import Slots
from shoal.launcher.hosts import Hosts
from shoal.launcher.jobs import Script, run_script

_SENT = ("NCCL", "GLOO", "PYTHON", "MLFLOW", "MV2", "UCX", "TORCH", "OMP_", "HF_")
_NOT_REACHED = 255  # ssh's own exit code
_TIME_TO_REACH = 35  # seconds; a host that fails within them never joined
_TIME_TO_FOLLOW = 10  # seconds, for the other hosts to end by themselves after one has failed


def is_this_host(name: str) -> bool:
    return name in ("localhost", "127.0.0.1", socket.gethostname())


def run_on_hosts(
    script: Script,
    slots: Slots,
    address: str | None,
    port: int | None,
    max_restarts: int,
) -> None:
    if len(slots) == 1 and is_this_host(host := next(iter(slots))):
        os.environ.update(_devices(slots[host]))
        return run_script(script, len(slots[host]), Hosts(port=port or 0), max_restarts)
    script.check()
    size, token = len(slots), secrets.token_hex(8)
    place = (address or _address_of(next(iter(slots))), port or 29500)
    launchers: dict[str, subprocess.Popen[bytes]] = {}
    previous = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def pass_on(number: int, _: object) -> None:
        for each in launchers.values():
            _tell(each, number)

    try:
        for number in previous:
            signal.signal(number, pass_on)
        for index, (host, devices) in enumerate(slots.items()):
            hosts = Hosts(size, size, 1, *place, index, token) if size > 1 else Hosts()
            job = {"script": asdict(script), "ranks": len(devices), "hosts": asdict(hosts)}
            environment = _environment() | _devices(devices)
            launchers[host] = _start(host)
            _tell(launchers[host], job | {"environment": environment, "restarts": max_restarts})
        _wait(launchers, patient=max_restarts > 0)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for launcher in launchers.values():
            with suppress(subprocess.TimeoutExpired):
                launcher.communicate(timeout=5)  # which closes its input
            launcher.kill()


def _devices(devices: list[int]) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, devices))}


def _address_of(host: str) -> str:
    """The name may be an alias in ssh's own config. This connects to nothing."""
    if is_this_host(host):
        return socket.gethostname()
    settings = _ssh("-G", "--", host, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    lines = settings.communicate()[0].decode().splitlines()
    return next((line.split()[1] for line in lines if line.startswith("hostname ")), host)


def _ssh(*arguments: str, **streams: Any) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(["ssh", *arguments], start_new_session=True, **streams)
    except OSError as error:
        raise ConfigError(f"A hostfile needs ssh: {error}") from None


def _start(host: str) -> subprocess.Popen[bytes]:
    """In the same folder and with the same Python, which every host must have."""
    command = [sys.executable, "-P", "-m", __name__]
    if is_this_host(host):
        return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    path = [f"PYTHONPATH={os.environ['PYTHONPATH']}"] if "PYTHONPATH" in os.environ else []
    line = f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(['env', *path, *command])}"
    options = ["-T", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=20"]
    return _ssh(*options, "--", host, line, stdin=subprocess.PIPE)


def _environment() -> dict[str, str]:
    sent = {name: value for name, value in os.environ.items() if name.startswith(_SENT)}
    name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    for path in filter(Path.is_file, (Path.home() / name, Path(name))):
        for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), start=1):
            key, equals, value = (part.strip() for part in line.partition("="))
            if key.isidentifier() and equals:
                quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
                sent[key] = value[1:-1] if quoted else value
            elif key and not key.startswith("#"):
                raise ConfigError(f"Line {number} of {path} is not NAME=VALUE.")
    return sent


def _tell(launcher: subprocess.Popen[bytes], message: Any) -> None:
    assert launcher.stdin is not None
    with suppress(OSError):  # its exit code says why
        os.write(launcher.stdin.fileno(), json.dumps(message).encode() + b"\n")


def _wait(launchers: dict[str, subprocess.Popen[bytes]], patient: bool) -> None:
    """`patient`: a job that restarts may go on without a host, so the first one's end counts."""
    first, deadline, codes = next(iter(launchers)), float("inf"), dict[str, int]()
    started = time.monotonic()
    while len(codes) < len(launchers) and time.monotonic() < deadline:
        time.sleep(0.05)
        for host, launcher in launchers.items():
            if host not in codes and (code := launcher.poll()) is not None:
                codes[host] = code
                fatal = host == first or not patient or time.monotonic() - started < _TIME_TO_REACH
                if code not in (0, 128 + signal.SIGTERM) and fatal:
                    deadline = min(
                        deadline, time.monotonic() + _TIME_TO_FOLLOW * (code != _NOT_REACHED)
                    )
    for host, code in codes.items() if codes.get(first) != 0 else ():
        if code == _NOT_REACHED:
            raise JobError(f"ssh did not reach {host}, or lost it. It must ask for no password.")
        if code == 128 + signal.SIGTERM:
            raise JobError("Stopped by SIGTERM.", code)
        if code:
            raise JobError(f"The launcher on {host} exited with code {code}.", abs(code))


def _obey(orders: Iterable[str]) -> None:
    for line in orders:
        os.kill(os.getpid(), int(line))
    os.kill(os.getpid(), signal.SIGHUP)


def main() -> int:
    orders = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the ranks must not read them
    job = json.loads(orders.readline())
    os.environ.update(job["environment"])
    threading.Thread(target=_obey, args=[orders], daemon=True).start()
    hosts = Hosts(**job["hosts"])
    try:
        run_script(Script(**job["script"]), job["ranks"], hosts, job["restarts"])
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except ShoalError as error:
        code = error.exit_code if isinstance(error, JobError) else 2
        told_elsewhere = hosts.index and getattr(error, "reached_all_hosts", False)
        if not told_elsewhere and code != 128 + signal.SIGTERM:
            print(f"shoal: {error}", file=sys.stderr)
        return code
    return 0


if __name__ == "__main__":
    sys.exit(main())
