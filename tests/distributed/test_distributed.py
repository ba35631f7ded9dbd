"""Reduce to a root, in real processes on loopback. The checks themselves are in support/ranks.py."""

import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from processes import ROOT, fresh

import torchops


def nccl(world):
    return pytest.param("nccl", world, marks=pytest.mark.cuda)


def run_ranks(check, backend, world):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    # NCCL lets two ranks share one GPU if it takes them for two hosts.
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [
                sys.executable,
                ROOT / "tests/support/ranks.py",
                check,
                backend,
                *map(str, (rank, world, store.port)),
            ],
            env={**os.environ, **settings, "NCCL_HOSTID": f"rank{rank}"},
        )
        for rank in range(world)
    ]
    try:
        # The others would wait for a rank that has failed.
        deadline = time.monotonic() + 400
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert codes == [0] * world
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize(("backend", "world"), [*(("gloo", world) for world in (1, 2, 3, 4)), nccl(1), nccl(2)])
def test_values_gradients_and_refusals(backend, world):
    run_ranks("everything", backend, world)


@pytest.mark.parametrize(("backend", "world"), [("gloo", 2), nccl(2)])
@pytest.mark.parametrize(
    "check", ["compiled", "sharded_and_replicated_under_the_override", "sharded_and_replicated_and_compiled"]
)
def test_with_the_rest_of_torch(check, backend, world):
    run_ranks(check, backend, world)


def test_steps_under_compiled_autograd():
    run_ranks("compiled_autograd", "gloo", 2)


def test_a_dead_peer_is_an_error():
    run_ranks("dead_peer", "gloo", 2)


def test_the_fake_process_group():
    fresh("fake_process_group")


def test_no_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        torchops.distributed.reduce(torch.ones(3), 0)
