import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

import shoal


def start(tmp_path, source, *arguments, command=("shoal", "run", "-n", "2"), **environment):
    script = tmp_path / "a $cript.py"
    script.write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, "-m", *command, script, *arguments],
        env=os.environ | environment,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for(*paths):
    deadline = time.monotonic() + 60
    while not all(path.exists() for path in paths):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_arguments_devices_and_variables_arrive_byte_for_byte(tmp_path):
    (tmp_path / "sibling.py").touch()
    source = """
        import json, os, sys
        import sibling
        seen = {"argv": sys.argv[1:], "cores": sorted(os.sched_getaffinity(0)), "name": __name__}
        json.dump(seen | dict(os.environ), open(os.environ["RANK"], "w"))
    """
    arguments = [
        "-n",
        "3",
        "--help",
        "",
        "a b",
        "${local_rank}",
        "$$",
        "'\"\\",
        "--",
        "*",
        "é\n",
        "\udcff",
    ]
    variables = {"CUDA_VISIBLE_DEVICES": "4,5", "SLURM_TASKS_PER_NODE": "64(x2)"}
    assert start(tmp_path, source, *arguments, **variables).wait() == 0
    seen = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(2)]
    for rank, each in enumerate(seen):
        assert each["argv"] == arguments and each["name"] == "__main__"
        assert variables.items() <= each.items() and each["LOCAL_RANK"] == str(rank)
    if len(cores := os.sched_getaffinity(0)) >= 2:
        assert sorted(seen[0]["cores"] + seen[1]["cores"]) == sorted(cores)
        assert int(seen[0]["OMP_NUM_THREADS"]) <= len(seen[0]["cores"])


def test_the_first_traceback_is_shown_once(tmp_path):
    source = """
        import shoal, torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        engine = shoal.Engine(model, optimizer, shoal.Config(device="cpu"))
        def loss_fn(model, batch):
            return model(batch).sum() * (1 / (1 - engine.data_rank))
        engine.train_step(torch.ones(1, 2), loss_fn)
    """
    job = start(tmp_path, source)
    errors = job.communicate()[1]
    assert job.returncode == 1
    assert errors.startswith("shoal: Rank 1 failed") and "runpy" not in errors
    assert errors.count("Traceback") == errors.count("ZeroDivisionError") == 1


@pytest.mark.parametrize(
    ("ending", "code", "message"),
    [
        ("sys.exit(7)", 7, "code 7"),
        ("os.kill(os.getpid(), 9)", 137, "Rank 1 was killed by SIGKILL."),
    ],
)
def test_a_rank_that_dies_ends_the_job(tmp_path, ending, code, message):
    source = f"import os, sys, time\n{ending} if os.environ['RANK'] == '1' else time.sleep(100)"
    job = start(tmp_path, source)
    assert message in job.communicate(timeout=30)[1] and job.returncode == code


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_job_listens_on_loopback_only_and_leaves_no_process(tmp_path, stop):
    source = """
        import shoal, time, torch
        engine = shoal.Engine(torch.nn.Linear(2, 2), None, shoal.Config(device="cpu"))
        open(str(engine.data_rank), "w").close()
        time.sleep(100)
    """
    job = start(tmp_path, source, TMPDIR=str(tmp_path))
    try:
        wait_for(tmp_path / "0", tmp_path / "1")
        processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        sockets = [each for process in processes for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    finally:
        job.send_signal(stop)
    assert "Traceback" not in job.communicate(timeout=20)[1] and job.returncode != 0
    alive = psutil.wait_procs(processes, timeout=2)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_one_file_gives_one_result_under_python_and_torchrun(tmp_path):
    source = """
        import shoal, torch
        torch.manual_seed(0)
        model, data = torch.nn.Linear(2, 2), torch.randn(12, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        engine = shoal.Engine(model, optimizer, shoal.Config(zero=3, device="cpu"))
        for batch in engine.loader(data, 5, epochs=2):
            result = engine.train_step(batch, lambda model, rows: model(rows).square().mean())
        if engine.data_rank == 0:
            print(engine.data_size, f"{result.loss:.4f}")
    """
    torchrun = (
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    sharded = start(tmp_path, source, command=torchrun).communicate()[0].split()
    alone = subprocess.check_output([sys.executable, tmp_path / "a $cript.py"], text=True).split()
    assert sharded == ["2", alone[1]] and alone[0] == "1"


def test_launch_returns_each_ranks_result_and_leaves_the_signal_handlers():
    handler = signal.getsignal(signal.SIGINT)
    assert shoal.launch(lambda x, by: x + by * int(os.environ["RANK"]), 3, 1, by=2) == [1, 3, 5]
    assert signal.getsignal(signal.SIGINT) is handler
    with pytest.raises(shoal.ShoalError, match="from 1 to"):
        shoal.launch(print, 10**6)
