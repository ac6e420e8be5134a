"""Rank processes that stay alive from test to test, since importing torch takes seconds."""

import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback

import cloudpickle
import torch
import torch.distributed as dist


def _serve(rank, size, store_path, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    torch.seed()
    dist.init_process_group("gloo", store=dist.FileStore(store_path), rank=rank, world_size=size)
    while True:
        function = pickle.loads(pipe.recv_bytes())
        try:
            pipe.send_bytes(cloudpickle.dumps((True, function())))
        except BaseException:
            pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))


class Pool:
    def __init__(self, size, deadline=60):
        self.size, self._deadline = size, deadline
        self._processes, self._pipes = [], []

    def run(self, function):
        """Call `function` on every rank. After a failure the next call gets new processes."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps(function))
        replies, deadline = {}, time.monotonic() + self._deadline
        try:
            while len(replies) < self.size:
                waiting = [pipe for pipe in self._pipes if pipe not in replies]
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, "the ranks passed their deadline"
                for pipe in ready:
                    passed, replies[pipe] = pickle.loads(pipe.recv_bytes())
                    assert passed, f"rank {self._pipes.index(pipe)}:\n{replies[pipe]}"
        except BaseException:
            self.stop()
            raise
        return [replies[pipe] for pipe in self._pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["shoal.engine", "torch._dynamo", "peft"])
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, f"{self._folder.name}/store", theirs)
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            self._pipes.append(ours)
