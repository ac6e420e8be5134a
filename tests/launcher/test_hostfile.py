import json
import os
import subprocess
import sys

import pytest

from shoal.errors import ConfigError
from shoal.launcher import Script
from shoal.launcher.hostfile import choose, read_hostfile

SLOTS = {"a": [0, 1, 2], "b": [0, 1]}


def test_a_hostfile_as_people_type_it(tmp_path):
    (path := tmp_path / "hosts").write_bytes(
        b"\xef\xbb\xbf# ours\r\n a\tslots=3 # big\r\n\r\nb slots = 2"
    )
    assert read_hostfile(path) == SLOTS
    for text, message in {
        "a slots=1\na slots=2": "Line 2 .* again",
        "-oProxyCommand=x slots=1": "Line 1",
        "a;b slots=1": "Line 1",
        "a slots=0": "from 1",
        "# none": "no host",
    }.items():
        path.write_text(text)
        with pytest.raises(ConfigError, match=message):
            read_hostfile(path)


def test_choosing_hosts_and_devices():
    assert choose(SLOTS, "b@a:2,0", None, None, None) == {"a": [0, 2], "b": [0, 1]}
    assert choose(SLOTS, None, "a:1@b", None, None) == {"a": [0, 2]}
    assert choose(SLOTS, None, None, 1, 2) == {"a": [0, 1]}
    for wrong in (("c", None, None, None), ("a:3", None, None, None), (None, None, 3, None)):
        with pytest.raises(ConfigError, match="a has 3, b has 2"):
            choose(SLOTS, *wrong)


def test_only_a_script_that_takes_the_local_rank_is_given_it(tmp_path):
    (path := tmp_path / "train.py").write_text("# no --local_rank here")
    assert Script(str(path)).rank_option() == ""
    assert Script(str(path), local_rank=True).rank_option() == "--local_rank"
    path.write_text("parser.add_argument(\n'--local-rank', type=int)")
    assert Script(str(path)).rank_option() == "--local-rank"
    assert Script(str(path), local_rank=False).rank_option() == ""


def test_hosts_start_in_order_and_no_shell_reads_an_argument(tmp_path):
    """Through a stand-in for ssh, which hands its command to a shell as sshd does."""
    (folder := tmp_path / "it's $HOME").mkdir()
    (folder / "ssh").write_text('#!/bin/sh\nfor last; do :; done; cd /; exec sh -c "$last"\n')
    (folder / "ssh").chmod(0o755)
    (folder / "hosts").write_text("one slots=2\ntwo slots=3\n")
    (folder / ".deepspeed_env").write_text('GREETING="a b=c"\n')
    (folder / "job.py").write_text(
        "import json, os, sys\n"
        "names = 'CROSS_RANK', 'CUDA_VISIBLE_DEVICES', 'GREETING'\n"
        "with open(os.environ['RANK'], 'w') as file:\n"
        "    json.dump([*sys.argv[1:], *map(os.environ.get, names)], file)\n"
    )
    port, odd = str(20000 + os.getpid() % 10000), "$(touch x); 'y' \n"
    options = ["-H", "hosts", "-e", "two:0,1", "--master_addr=127.0.0.1", "--master_port", port]
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    command = [sys.executable, "-m", "shoal", "run", *options, "--module", "job", odd]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=100)
    assert [json.loads((folder / str(rank)).read_text()) for rank in range(3)] == [
        ["--local_rank=0", odd, "0", "0,1", "a b=c"],
        ["--local_rank=1", odd, "0", "0,1", "a b=c"],
        ["--local_rank=0", odd, "1", "2", "a b=c"],
    ]
