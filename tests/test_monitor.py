import gzip
import json
import time

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal.errors import ConfigError
from shoal.monitor.stopwatch import Stopwatch
from tests.reference import Twins, config_of, gpt, tokens

LATE = 0.15


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("where", ["data", "compute"])
def test_a_slow_rank_is_named(pools, tmp_path, where, by_hand):
    def dawdle(place):
        time.sleep(LATE * (dist.get_rank() == 1 and place == where))

    def body():
        engine = (twins := Twins(config_of(zero=2), gpt)).engine
        twins.model.head.register_forward_pre_hook(lambda *_: dawdle("compute"))
        monitor = shoal.Monitor(engine, every=2, log=tmp_path / "log.jsonl", progress=False)
        for step in range(4):
            dawdle("data")
            if by_hand:
                engine.backward(*shoal.losses.causal_lm(twins.model, twins.share(tokens(step))))
                engine.step()
            else:
                engine.train_step(twins.share(tokens(step)), shoal.losses.causal_lm)
        engine.close()
        assert "train_step" not in vars(engine) and "forward" not in vars(twins.model)
        return monitor.report

    report, *others = pools(3).run(body)
    assert (report["slowest_rank"], report["slowest_in"]) == (1, where)
    assert report["slowest_by"] > 0.8 * LATE and report["seconds"]["waiting"] > 0.5 * LATE
    assert report["samples_per_second"] * report["step_seconds"] == pytest.approx(7)
    assert report["tokens_per_second"] / report["samples_per_second"] == pytest.approx(9 - by_hand)
    lines = [*map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())]
    assert [each["step"] for each in lines] == [2, 4] and lines[1] == report == others[0]


def test_a_pipeline_trains_the_same_and_leaves_a_timeline_and_a_board(pools, tmp_path):
    def body():
        twins = Twins(config_of(pipeline=2, micro_batches=2), gpt)
        files = {"timeline": tmp_path / "steps.json.gz", "tensorboard": tmp_path / "board"}
        monitor = shoal.Monitor(twins.engine, every=3, timeline_steps=range(1, 3), **files)
        twins.train(data=tokens, loss_fn=shoal.losses.causal_lm).engine.close()
        return monitor.report

    report = pools(2).run(body)[0]
    assert report["samples_per_second"] * report["step_seconds"] == pytest.approx(7)
    events = json.loads(gzip.decompress((tmp_path / "steps.json.gz").read_bytes()))["traceEvents"]
    updates = [[e for e in events if e["name"] == "optimizer" and e["pid"] == n] for n in (1, 2)]
    for first, second in zip(*updates, strict=True):  # they end together, on one clock
        assert (
            first["ts"] < second["ts"] + second["dur"] and second["ts"] < first["ts"] + first["dur"]
        )
    assert len(updates[0]) == 2
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert board.Scalars("loss")[0].value == pytest.approx(report["loss"])


def test_a_bad_path_raises_everywhere_and_monitors_can_follow_each_other(pools, tmp_path):
    (tmp_path / "file").touch()

    def body():
        twins = Twins(config_of())
        with pytest.raises(ConfigError, match="cannot write"):
            shoal.Monitor(twins.engine, log=tmp_path / "file/log.jsonl")
        for step in (1, 2):
            monitor = shoal.Monitor(twins.engine, progress=False)
            twins.train(1)
            monitor.close()
            assert monitor.report["step"] == step

    pools(2).run(body)


def test_a_long_wait_for_a_report_keeps_few_marks():
    start, watch = time.perf_counter(), Stopwatch(torch.device("cpu"))
    for _ in range(10_000):
        with watch.phase("compute"):
            pass
    assert len(watch._marks) < 5000
    assert sum(watch.take().values()) == pytest.approx(time.perf_counter() - start, abs=0.01)
