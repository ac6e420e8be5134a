import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal.comm.mesh import Mesh
from shoal.comm.shared import Shared
from shoal.comm.transport import Native, Paired
from shoal.geometry import even_bounds
from tests.reference import Twins, config_of

CPU = torch.device("cpu")


def transport_of(kind):
    if kind == "native":  # NCCL's code path, on Gloo
        return Native(dist.group.WORLD, CPU)
    mesh = Mesh(config_of(transport=kind), CPU)
    mesh.divide()
    assert type(mesh.world) is {"auto": Shared, "collective": Paired}[kind]
    return mesh.world


@pytest.mark.one_in(2)
@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("kind", ["auto", "collective", "native"])
def test_exchanges_are_exact_for_any_bounds(pools, ranks, kind):
    def body():
        transport, dice = transport_of(kind), random.Random(0)
        for total in [0, 1, 12, 36, 1000, 2_400_000 * ranks]:
            cuts = sorted(dice.randint(0, total) for _ in range(ranks - 1))
            for bounds in (even_bounds(total, ranks), (0, *cuts, total)):
                pattern = (torch.arange(total) % 50).bfloat16()
                whole = transport.empty(total, torch.bfloat16)
                whole.copy_(pattern + 1024 * (transport.rank == 0))
                expected = (pattern + 1024).float() + pattern.float() * (ranks - 1)
                summed = transport.empty(total, torch.float32).fill_(torch.nan)
                transport.reduce(whole, bounds, transport.part(summed, bounds))
                transport.reduce(whole, bounds, transport.part(summed, bounds), add=True)
                transport.gather(summed, bounds)
                assert torch.equal(summed, 2 * expected)
                transport.all_reduce(summed)
                assert torch.equal(summed, 2 * ranks * expected)
                transport.all_reduce(whole, into=summed)
                assert torch.equal(summed, expected)
                if total % 2 == 0:
                    mine = transport.reduce_in_place(whole, bounds, torch.float32)
                    assert mine is None or torch.equal(mine, transport.part(expected, bounds))

    pools(ranks).run(body)


@pytest.mark.parametrize("ranks", [3, 4])
@pytest.mark.parametrize("kind", ["auto", "collective"])
def test_messages_arrive_in_rank_order(pools, ranks, kind):
    def body():
        transport = transport_of(kind)
        for length in (0, 1, 16384, 300_000):
            expected = [bytes([rank]) * length for rank in range(ranks)]
            assert transport.share(expected[transport.rank]) == expected

    pools(ranks).run(body)


def test_the_collective_transport_uses_no_shared_memory(pools):
    def body():
        with mock.patch("os.memfd_create", side_effect=AssertionError):
            assert type(transport_of("collective")) is Paired

    pools(2).run(body)


def test_a_region_is_reused_only_once_every_view_of_it_has_gone():
    arena = Shared.new_arena()
    first = arena.empty(1000, torch.float32).fill_(1)
    address, view = first.data_ptr(), first[10:20]
    del first
    second = arena.empty(1000, torch.float32).fill_(2)
    assert second.data_ptr() != address and (view == 1).all()
    del view
    assert arena.empty(900, torch.float32).data_ptr() == address


@pytest.mark.one_in(2)
@pytest.mark.parametrize("hosts", ["aabb", "abaa"])
def test_ranks_on_several_hosts_equal_one_process(hosts):
    def body():
        identity = hosts[int(os.environ["RANK"])].encode()
        with mock.patch("shoal.comm.host._identity", return_value=identity):
            for zero, replicas in (0, 1), (1, 1), (2, 1), (3, 1), (3, 2):
                for precision in ("fp32", "bf16"):
                    config = config_of(
                        zero=zero, replicas=replicas, precision=precision, micro_batches=2
                    )
                    engine = Twins(config).train(2).engine
                    assert (
                        type(engine._mesh.world) is Shared and not engine._mesh.world.shares_memory
                    )

    shoal.launch(body, 4)
