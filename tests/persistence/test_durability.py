"""Whatever happens to a save, a whole checkpoint is left."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from shoal.checkpoint import files, folder
from shoal.errors import CheckpointError, MismatchError
from tests.reference import Twins, adamw, config_of, mlp, regression, squared_error

SCRIPTS = Path(__file__).parents[2] / "scripts"


def partly_frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def new_engine(**options):
    return Twins(config_of(zero=3, **options), partly_frozen, adamw).engine


def step(engine):
    engine.train_step(regression(engine.steps), squared_error)
    return engine.full_state_dict()


def assert_loads(path, states):
    engine = new_engine()
    engine.load(path)
    assert_close(engine.full_state_dict(), states[engine.steps], rtol=0, atol=0)
    return engine.steps


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_a_failure_at_each_file_operation_leaves_the_old_or_the_new(pools, tmp_path, failing_rank):
    operations = ["os.fsync", "os.rename", "os.unlink", "os.mkdir", "os.rmdir", "os.open"]

    def attempt(engine, budget):
        """From the operation that uses up the budget on, the disk refuses everything."""
        left = budget

        def failing(real):
            def operation(*args, **kwargs):
                nonlocal left
                if dist.get_rank() == failing_rank:
                    left -= 1
                    if left < 0:
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return real(*args, **kwargs)

            return operation

        with ExitStack() as stack:
            for name in operations:
                stack.enter_context(mock.patch(name, failing(getattr(os, name[3:]))))
            try:
                engine.save(tmp_path, keep=1).result()
            except CheckpointError as error:
                assert "No space left" in str(error)
                return False, False
        everyones = [None, None]
        dist.all_gather_object(everyones, left)
        return True, min(everyones) >= 0

    def body():
        engine, states, failures = new_engine(), {}, 0
        states[1] = step(engine)
        engine.save(tmp_path).result()
        for budget in range(100):
            engine.model[0].bias.data.add_(1)  # so that frozen weights are written too
            states[budget + 2] = step(engine)
            saved, untouched = attempt(engine, budget)
            assert assert_loads(tmp_path, states) in [engine.steps, engine.steps - 1][: 2 - saved]
            engine.save(tmp_path, keep=1).result()
            assert assert_loads(tmp_path, states) == engine.steps
            failures += not saved
            if untouched:
                break
        assert untouched and failures >= 5
        assert len(folder.checkpoints(tmp_path)) == 1

    pools(2).run(body)


def test_training_goes_on_during_a_save_and_does_not_alter_it(pools, tmp_path):
    def body():
        engine, gate, write = new_engine(), threading.Event(), files.write_durably
        states = {1: step(engine)}
        with mock.patch.object(files, "write_durably", lambda *a: gate.wait() and write(*a)):
            saving = engine.save(tmp_path)
            step(engine)
            assert not saving.done()
            gate.set()
            saving.result()
        assert_loads(tmp_path, states)

    pools(2).run(body)


def test_a_failure_that_nobody_waited_for_raises_at_the_next_call(pools, tmp_path):
    def body():
        engine = new_engine()
        with mock.patch("os.fsync", side_effect=OSError(errno.EIO, "Input/output error")):
            saving = engine.save(tmp_path)
            while not saving.done():
                pass
        with pytest.raises(CheckpointError, match=r"step-0 failed.*Input/output error"):
            step(engine)
        step(engine)

    pools(2).run(body)


def test_a_failure_that_nobody_saw_fails_the_exit(tmp_path):
    source = """if True:
        import resource, signal, shoal, torch
        engine = shoal.Engine(torch.nn.Linear(200, 200), None, shoal.Config(device="cpu"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        engine.save("here")
    """
    job = subprocess.run(
        [sys.executable, "-c", source], cwd=tmp_path, capture_output=True, text=True
    )
    assert job.returncode == 1 and "File too large" in job.stderr
    assert list((tmp_path / "here").iterdir()) == []


def test_any_flipped_bit_is_named_with_the_way_back(pools, tmp_path):
    def body():
        engine, states, dice = new_engine(), {}, random.Random(0)
        for count in (1, 2):
            states[count] = step(engine)
            newest = engine.save(tmp_path).result()
        for path in sorted(newest.iterdir()) * 15:
            whole = path.read_bytes()
            damaged = bytearray(whole)
            damaged[dice.randrange(100, len(whole))] ^= 1 << dice.randrange(8)
            dist.barrier()
            if dist.get_rank() == 0:
                path.write_bytes(damaged)
            with pytest.raises(
                CheckpointError, match=r"000002-step-2 is damaged.*load\(.*000001-step-1"
            ):
                engine.load(tmp_path, missing_ok=True)
            if dist.get_rank() == 0:
                path.write_bytes(whole)
            dist.barrier()
        assert_close(engine.full_state_dict(), states[2], rtol=0, atol=0)
        assert assert_loads(tmp_path / "000001-step-1", states) == 1

    pools(2).run(body)


@pytest.fixture
def saved(pools, tmp_path):
    def body():
        engine = new_engine()
        step(engine)
        return engine.save(tmp_path / "run").result()

    return pools(2).run(body)[0]


def load_error(pools, path):
    def body():
        with pytest.raises(CheckpointError) as caught:
            new_engine().load(path)
        return str(caught.value)

    return pools(1).run(body)[0]


@pytest.mark.parametrize("name", ["shoal-00001.safetensors", "manifest.json"])
def test_a_missing_file_is_named(pools, saved, name):
    (saved / name).unlink()
    assert name in load_error(pools, saved.parent)


@pytest.mark.parametrize(
    "name", ["../../x/shoal-00001.safetensors", "/x/shoal-00001.safetensors", "link"]
)
def test_a_manifest_cannot_point_outside_its_folder(pools, saved, tmp_path, name):
    inside = saved / "shoal-00001.safetensors"
    (tmp_path / "x").mkdir()
    outside = shutil.move(inside, tmp_path / "x")
    if name == "link":
        inside.symlink_to(outside)
    else:
        text = json.dumps(folder.read_manifest(saved))
        text = text.replace('"shoal-00001.safetensors"', json.dumps(name))
        (saved / "manifest.json").write_bytes(folder.seal(json.loads(text)))
    assert "points outside its folder" in load_error(pools, saved.parent)


def test_only_what_shoal_wrote_is_deleted(pools, saved, tmp_path):
    root = saved.parent
    best = shutil.copytree(saved, root / "best")
    theirs = [saved / "notes.txt", root / "000000-step-0" / "mine.pt", root / "model.bin"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.touch()

    def body():
        engine = new_engine()
        states = {1: step(engine)}
        engine.save(root, keep=1).result()
        assert_loads(saved, states)  # it is another run's
        engine.load(saved)
        for _ in range(3):
            step(engine)
            engine.save(root, keep=2).result()
        assert_loads(best, states)

    pools(2).run(body)
    assert all(path.exists() for path in theirs) and list(saved.iterdir()) == theirs[:1]
    assert [path.name for path in folder.checkpoints(root)] == [
        "000002-step-1",
        "000004-step-3",
        "000005-step-4",
    ]


def test_a_save_by_one_rank_or_to_private_folders_raises(some_layout, tmp_path):
    def body(config):
        twins = Twins(config)
        with pytest.raises(MismatchError, match=r"rank 0: save; ranks? 1.*: train_step"):
            twins.engine.save(tmp_path) if dist.get_rank() == 0 else twins.train(1)
        with pytest.raises(CheckpointError, match="one shared folder"):
            twins.engine.save(tmp_path / str(dist.get_rank()))
        with pytest.raises(CheckpointError, match="Cannot save extra, a Linear"):
            twins.engine.save(tmp_path, torch.nn.Linear(1, 1))
        with pytest.raises(CheckpointError, match="no checkpoint"):
            twins.engine.load(tmp_path)
        twins.train(1)

    some_layout.run(body)


def test_a_job_killed_while_saving_leaves_a_whole_checkpoint():
    command = [sys.executable, SCRIPTS / "kill_while_saving.py", "--kills", "6"]
    assert "6 kills, 6 whole checkpoints" in subprocess.check_output(command, text=True)


def test_damage_is_not_passed_on_to_later_checkpoints(pools, tmp_path):
    def body():
        engine = new_engine()
        states = {1: step(engine)}
        first = engine.save(tmp_path).result()
        step(engine)
        (engine.save(tmp_path).result() / "shoal-00000.safetensors").write_bytes(b"")
        engine.load(first)
        engine.save(tmp_path, keep=2).result()
        assert_loads(first, states)  # the damaged one does not count as kept
        next(tmp_path.glob("*-frozen/*")).write_bytes(b"")
        with pytest.raises(CheckpointError, match="no earlier one that is whole"):
            new_engine().load(tmp_path)
        engine.save(tmp_path).result()
        assert_loads(tmp_path, states)

    pools(1).run(body)


def test_what_a_killed_save_left_goes_before_the_next_one_writes(saved):
    (leftover := saved.parent / "000002-step-9").mkdir()
    for name in ("shoal-unfinished", "shoal-00000.safetensors"):
        (leftover / name).touch()
    assert folder.begin(saved.parent, 9).name == "000003-step-9" and not leftover.exists()
    assert list(saved.parent.glob("*-frozen/*"))


def test_renamed_checkpoints_are_not_taken_for_none(pools, saved):
    saved.rename(saved.with_name("best"))

    def body():
        with pytest.raises(CheckpointError, match=r"only renamed.*best"):
            new_engine().load(saved.parent, missing_ok=True)

    pools(1).run(body)


def test_engines_that_work_side_by_side_cannot_share_a_folder(pools, tmp_path):
    def body():
        first, second = new_engine(), new_engine()
        first.save(tmp_path).result()
        with pytest.raises(CheckpointError, match="its own folder"):
            second.save(tmp_path, keep=1)

    pools(2).run(body)


def test_sigterm_saves_a_current_extra_and_exits_past_an_idle_engine(pools, tmp_path):
    def body():
        idle, engine, calls = new_engine(), new_engine(), []
        idle.save(tmp_path / "idle").result()
        previous = signal.signal(signal.SIGTERM, lambda *a: calls.append(1) or previous(*a))
        engine.save(tmp_path / "busy", lambda: engine.steps).result()
        if dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit, match="143"):
            for _ in range(3):
                step(engine)
        assert new_engine().load(tmp_path / "busy") == engine.steps == 2
        assert len(calls) == dist.get_rank()

    pools(2).run(body)
    pools(2).stop()
