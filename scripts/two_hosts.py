"""Runs jobs on two network namespaces as if they were hosts, and cuts the link between them.

It needs root and iproute2, and tries `mpirun` and `sshd` too if they are installed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

JOB = Path(__file__).with_name("steady_job.py")
HOSTS = [f"shoal-{os.getpid()}-{index}" for index in range(2)]
ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for examples, and only inside the namespaces


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextmanager
def two_hosts() -> Iterator[Path]:
    try:
        for host in HOSTS:
            ip("netns", "add", host)
        ip("-n", HOSTS[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", HOSTS[1])
        for host, address in zip(HOSTS, ADDRESSES, strict=True):
            ip("-n", host, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", host, "link", "set", link, "up")
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    finally:
        for host in HOSTS:
            subprocess.run(["ip", "netns", "delete", host], check=False)


def start(host: str, *command: object) -> subprocess.Popen[str]:
    line = ["ip", "netns", "exec", host, *map(str, command)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def expect(title: str, jobs: list[subprocess.Popen[str]], *wanted: tuple[int, str]) -> None:
    began = time.monotonic()
    try:
        for job, (code, text) in zip(jobs, wanted, strict=True):
            shown = job.communicate(timeout=120)[0]
            if job.returncode != code or text not in shown:
                raise SystemExit(f"{title}: expected {text!r}, got code {job.returncode}:\n{shown}")
            lines = [line for line in shown.splitlines() if not line.startswith("[W")]
            print(f"{title}, after {time.monotonic() - began:.0f} s:", *lines, sep="\n    ")
    finally:
        for job in jobs:
            job.kill()


def run(folder: Path, restarts: int, cut: bool) -> list[subprocess.Popen[str]]:
    options = [
        "-n2",
        "--nnodes=2",
        f"--rendezvous={ADDRESSES[0]}:29400",
        f"--max-restarts={restarts}",
    ]
    command = [sys.executable, "-m", "shoal", "run", *options, JOB, folder, *["--hold"] * cut]
    jobs = [start(host, *command) for host in HOSTS]
    if cut:
        while len(list(folder.glob("pid-*"))) < 4 and all(job.poll() is None for job in jobs):
            time.sleep(0.1)
        ip("-n", HOSTS[1], "link", "set", "wire", "down")
        (folder / "go").touch()
    return jobs


@contextmanager
def ssh_servers(folder: Path) -> Iterator[list[object]]:
    """A server on each host. Gives a command that runs another with an ssh that trusts them."""
    key, client = folder / "key", folder / "ssh"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (folder / "known").write_text(f"* {(folder / 'key.pub').read_text()}")
    options = f"-F none -i {key} -o UserKnownHostsFile={folder / 'known'}"
    client.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} {options} "$@"\n')
    client.chmod(0o700)
    Path("/run/sshd").mkdir(exist_ok=True)
    sshd = [shutil.which("sshd"), "-D", "-f/dev/null", f"-h{key}", "-oPidFile=none"]
    sshd += [f"-oAuthorizedKeysFile={key}.pub", "-oStrictModes=no", "-oPasswordAuthentication=no"]
    servers = [
        start(host, *sshd, f"-oListenAddress={address}")
        for host, address in zip(HOSTS, ADDRESSES, strict=True)
    ]
    time.sleep(1)
    try:
        yield ["env", f"PATH={folder}:{os.environ['PATH']}"]
    finally:
        for server in servers:
            server.kill()


def over_ssh() -> None:
    for title, second, hold, wanted in (
        ("A hostfile", ADDRESSES[1], False, (0, "steps 0 to 30 on 3 ranks")),
        ("A hostfile, with SIGTERM", ADDRESSES[1], True, (143, "on SIGTERM")),
        ("A hostfile with a wrong host", "192.0.2.3", False, (1, "ssh did not reach 192.0.2.3")),
    ):
        with two_hosts() as folder, ssh_servers(folder) as with_keys:
            (folder / "hosts").write_text(f"{ADDRESSES[0]} slots=2\n{second} slots=1\n")
            (work := folder / "it's $HOME").mkdir()
            launch = [sys.executable, "-m", "shoal", "run", "--hostfile", folder / "hosts"]
            job = start(HOSTS[0], *with_keys, *launch, JOB, work, *["--hold"] * hold)
            if hold:
                while len(list(work.glob("pid-*"))) < 3 and job.poll() is None:
                    time.sleep(0.1)
                job.terminate()
                time.sleep(1)
                (work / "go").touch()
            expect(title, [job], wanted)


def main() -> None:
    if shutil.which("sshd"):
        over_ssh()
    with two_hosts() as folder:
        expect("Two hosts", run(folder, 0, cut=False), (0, "steps 0 to 30 on 4 ranks"), (0, ""))
    with two_hosts() as folder:
        expect("Link cut", run(folder, 0, cut=True), (1, "Rank 3 on"), (1, "Rank 1 on"))
    with two_hosts() as folder:
        finished = (0, "steps 10 to 30 on 2 ranks")
        expect("Link cut, with a restart", run(folder, 1, cut=True), finished, (1, "Cannot reach"))
    if shutil.which("mpirun"):
        with two_hosts() as folder:
            mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 3]
            job = start(HOSTS[0], *mpirun, sys.executable, JOB, folder)
            expect("mpirun", [job], (0, "steps 0 to 30 on 3 ranks"))


if __name__ == "__main__":
    main()
