"""Two `torchrun` nodes on loopback, and four local ranks. So many interpreters need their own `make test-nodes`."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.launchers import jobs

pytestmark = pytest.mark.skipif(not os.environ.get("COVEY_TEST_NODES"), reason="run by make test-nodes")


def kill(node):
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def two_nodes(job):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with ExitStack() as stack:
        nodes = []
        for number in range(2):
            command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}", *address]
            log = stack.enter_context(job.with_name(f"node{number}.log").open("a"))
            nodes.append(subprocess.Popen([*command, "-m", "covey", "train", job], env=environment, stderr=log))
            stack.callback(lambda node=nodes[-1]: node.poll() is None and kill(node))
        yield nodes


def test_killing_one_node_ends_the_other_and_a_restart_resumes(tiny_run, tmp_path):
    job = jobs.write_job(tiny_run, tmp_path, **{"parallel.sharding": "zero3", "output.save_every": 1})

    with two_nodes(job) as (survivor, victim):
        jobs.wait_for((tmp_path / "held").exists)
        kill(victim)
        killed = time.monotonic()
        # The survivor stays held outside any collective, so only the watch can end it.
        assert survivor.wait(60) != 0
        print(f"The survivor ended after {time.monotonic() - killed:.0f} s.")
    assert "Another rank has died" in (tmp_path / "node0.log").read_text()

    (tmp_path / "hold").unlink()
    with two_nodes(job) as nodes:
        assert [node.wait(240) for node in nodes] == [0, 0]
    assert "Resuming from step 1." in (tmp_path / "node0.log").read_text()
    jobs.assert_equals_an_uninterrupted_run(tmp_path, 1e-6)


def test_hybrid_sharding_on_four_ranks_trains_as_one_process_does(tiny_run, tmp_path):
    layout = {"processes": 4, "sharding": "zero3", "shard_size": 2}
    job = jobs.write_job(tiny_run, tmp_path, parallel=layout, **{"objective.kl_coef": 0.5})
    (tmp_path / "hold").unlink()

    subprocess.run([*jobs.COVEY, "train", job], check=True, timeout=300)

    writers = sorted(path.name for path in (tmp_path / "run/checkpoints").glob("*/*.safetensors"))
    assert writers == ["rank0.safetensors", "rank1.safetensors"]
    jobs.assert_equals_an_uninterrupted_run(tmp_path, 1e-6)
