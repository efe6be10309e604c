"""Two nodes: two network namespaces on this machine, joined by a virtual cable."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
import torch

from tests.support.runs import RECIPE, metrics, overrides, run_recipe, stored_tensors, write_dataset

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and iproute2"
)


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture
def start_node(tmp_path):
    names = [f"tiletune-{os.getpid()}-{node}" for node in range(2)]
    addresses = ["10.77.0.1", "10.77.0.2"]
    with ExitStack() as stack:
        for name in names:
            if subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("this system does not allow network namespaces")
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, addresses, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("wire", "lo"):
                ip("-n", name, "link", "set", device, "up")

        def start(node, pairs, restarts):
            command = [
                *(
                    "ip",
                    "netns",
                    "exec",
                    names[node],
                    sys.executable,
                    "-m",
                    "torch.distributed.run",
                ),
                *("--nnodes=2", "--nproc-per-node=1", f"--max-restarts={restarts}"),
                *("--rdzv-backend=c10d", f"--rdzv-endpoint={addresses[0]}:29500", "--rdzv-id=test"),
                *(f"--rdzv-conf=is_host={1 - node}", f"--local-addr={addresses[node]}"),
            ]
            environment = {**os.environ, "GLOO_SOCKET_IFNAME": "wire"}
            log = stack.enter_context((tmp_path / f"node-{node}.log").open("w"))
            agent = psutil.Popen(
                [*command, RECIPE, *pairs], env=environment, stdout=log, stderr=log
            )
            stack.callback(end, agent)
            return agent

        yield start


def end(agent):
    with suppress(psutil.NoSuchProcess):
        for process in [*agent.children(recursive=True), agent]:
            process.kill()


def logs(folder):
    return "".join(path.read_text() for path in sorted(folder.glob("node-*.log")))


def test_killed_workers_restart_and_end_with_the_same_weights(ranks, shallow, tmp_path, start_node):
    data, output = write_dataset(tmp_path / "data"), tmp_path / "run"
    settings = ("train.steps=16", "checkpoint.every=2", "model.tile_size=42")
    ranks(2).run(run_recipe, overrides(shallow(), data, tmp_path / "undisturbed", *settings))

    agents = [
        start_node(n, overrides(shallow(), data, output, *settings), restarts=2) for n in (0, 1)
    ]
    deadline = time.monotonic() + 300
    while not list(output.glob("checkpoints/step-*")):
        assert time.monotonic() < deadline and agents[1].poll() is None, logs(tmp_path)
        time.sleep(0.02)
    for worker in agents[1].children():
        worker.kill()
    assert [agent.wait(300) for agent in agents] == [0, 0], logs(tmp_path)

    assert "Resumed from step" in logs(tmp_path)
    assert metrics(output, "loss") == metrics(tmp_path / "undisturbed", "loss")
    ours, expected = (stored_tensors(f / "final") for f in (output, tmp_path / "undisturbed"))
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)
