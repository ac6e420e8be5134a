"""Jobs that lose a rank, or are told to stop."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import shoal
from shoal.launcher.failures import first_failure
from tests.launcher.test_launch import wait_for
from tests.reference import Twins, config_of

JOB = Path(__file__).parents[2] / "scripts" / "steady_job.py"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


@pytest.fixture
def start():
    jobs = []

    def start(folder, *options, job=("--hold",)):
        folder.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "shoal", "run", *options, JOB, folder, *job]
        jobs.append(subprocess.Popen(command, **PIPES))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


def held(job, folder, ranks=2):
    """Once the job waits at step 15: its ranks' process ids, and all of its processes."""
    wait_for(*(files := [folder / f"pid-{rank}" for rank in range(ranks)]))
    time.sleep(0.1)
    return [int(file.read_text()) for file in files], psutil.Process(job.pid).children(True)


def assert_gone(processes):
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(processes, 1)[1])


def test_a_dead_rank_ends_its_own_job_only_and_a_restart_finishes(start, tmp_path):
    ended = start(tmp_path / "a", "-n2", job=("--hold", "--workers=1"))
    restarted = start(tmp_path / "b", "-n2", "--max-restarts=1")
    (pids, family), (others, _) = held(ended, tmp_path / "a"), held(restarted, tmp_path / "b")
    os.kill(pids[1], signal.SIGKILL)
    assert "Rank 1 was killed by SIGKILL" in ended.communicate(timeout=10)[0]
    assert ended.returncode == 137 and restarted.poll() is None
    assert_gone(family)
    os.kill(others[0], signal.SIGKILL)
    assert "steps 10 to 30 on 2 ranks" in restarted.communicate()[0] and restarted.returncode == 0


def test_sigterm_to_every_process_saves_at_the_next_step(start, tmp_path):
    job = start(tmp_path, "-n2", "--max-restarts=1", job=("--hold", "--workers=1"))
    family = held(job, tmp_path)[1]
    for process in (*family, job):
        process.terminate()
    time.sleep(0.5)
    (tmp_path / "go").touch()
    shown = job.communicate(timeout=20)[0]
    assert "step-16 on SIGTERM" in shown and "Traceback" not in shown and job.returncode == 143
    assert_gone(family)
    assert "steps 16 to 30 on 1 ranks" in start(tmp_path, "-n1").communicate()[0]


@pytest.mark.slow
def test_a_job_goes_on_without_a_host_that_has_gone(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        options = "-n1", "--nnodes=2", f"--rendezvous=127.0.0.1:{free.getsockname()[1]}"
    jobs = [start(tmp_path, *options, "--max-restarts=1") for _ in range(2)]
    second = psutil.Process(held(jobs[0], tmp_path)[0][1]).ppid()
    leader, follower = sorted(jobs, key=lambda job: job.pid == second)
    follower.kill()
    shown = leader.communicate()[0]
    assert "launcher on 127.0.0.1 has gone" in shown and "steps 10 to 30 on 1 ranks" in shown


@pytest.mark.parametrize("frozen", [False, True])
def test_a_frozen_rank_is_named_and_a_slow_one_is_waited_for(frozen):
    def body():
        from shoal.comm import watchdog

        watchdog.SILENCE = 3
        twins = Twins(config_of()).train(1)
        if twins.engine.data_rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP) if frozen else time.sleep(5)
        return twins.train(1).engine.steps

    if frozen:
        with pytest.raises(shoal.ShoalError, match=r"Rank 1 on .* no sign of life for 3 s"):
            shoal.launch(body, 2)
    else:
        assert shoal.launch(body, 2) == [2, 2]


def test_a_kill_is_put_down_to_memory_only_if_the_kernel_says_so(tmp_path):
    for out_of_memory in (False, True):
        failure = first_failure(tmp_path, {1: -signal.SIGKILL}, out_of_memory, None)
        assert ("out of memory" in str(failure)) == out_of_memory


def test_ranks_find_each_other_from_srun_variables_alone(tmp_path):
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_NUM_TASKS": "2"}
    step["SLURM_STEP_TASKS_PER_NODE"] = "2"
    ranks = [
        subprocess.Popen(
            [sys.executable, JOB, tmp_path], env=os.environ | step | {"SLURM_PROCID": rank}, **PIPES
        )
        for rank in "01"
    ]
    assert "on 2 ranks" in ranks[0].communicate(timeout=60)[0]
    assert [rank.wait() for rank in ranks] == [0, 0]


def test_a_save_on_rank_zero_before_a_barrier_ends_the_job_in_seconds(tmp_path):
    def body():
        engine = Twins(config_of()).engine
        if engine.data_rank == 0:
            (tmp_path / "began").touch()
            engine.save(tmp_path)
        torch.distributed.barrier()

    with pytest.raises(
        shoal.ShoalError, match=r"rank 0: save; rank 1: torch\.distributed\.barrier"
    ):
        shoal.launch(body, 2)
    assert time.time() - (tmp_path / "began").stat().st_mtime < 20  # and not Config.timeout
