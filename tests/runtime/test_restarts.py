"""Two torchrun agents with --max-restarts, as on two machines. NANORL_KILLS sets how many kills each run suffers."""

import os
import random
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from helpers import (
    PATHS,
    ROOT,
    assert_same_run,
    fit,
    free_port,
    job,
    launch_all,
    metrics,
    reward_that,
    same_weights,
    start,
    untimed,
    wait_until,
    words,
)

STATIC, ELASTIC = (
    "--master-addr 127.0.0.1 --master-port {port} --node-rank {i}",
    "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port}",
)


@contextmanager
def two_agents(flags, rendezvous):
    port = free_port()
    launchers = [f"--nnodes 2 --max-restarts 999 {rendezvous.format(port=port, i=i)}" for i in (0, 1)]
    agents = [
        start(flags, f"--out out --cache-dir cache{i}", ranks=1, launcher=launchers[i], log=f"{i}.txt") for i in (0, 1)
    ]
    try:
        yield agents
        assert [agent.wait(200) for agent in agents] == [0, 0], logs()
    finally:
        for agent in agents:
            with suppress(psutil.NoSuchProcess):
                for process in [*psutil.Process(agent.pid).children(), agent]:
                    process.kill()


def logs():
    return Path("0.txt").read_text() + Path("1.txt").read_text()


def kill_worker(agent):
    wait_until(psutil.Process(agent.pid).children)
    psutil.Process(agent.pid).children()[0].kill()


@pytest.mark.slow
@pytest.mark.parametrize("rendezvous, shard, kills", [(STATIC, "--shard", 2), (ELASTIC, "", 0)], ids=["static", "c10d"])
def test_kills_in_a_step_a_save_an_evaluation_or_a_start_change_nothing(fresh, rendezvous, shard, kills):
    kills = int(os.environ.get("NANORL_KILLS", kills)) or pytest.skip("runs with NANORL_KILLS; the next test has c10d")
    flags = f"{job('ppo', fresh)} --steps {4 * kills + 4} --save-every 1 --eval-every 1 --eval-data sums.jsonl {shard}"
    flags += " --passes 1"
    rng = random.Random(0)
    with two_agents(flags, rendezvous) as agents:
        for kill in range(kills):
            steps = logs().count("Held out")
            wait_until(lambda steps=steps: logs().count("Held out") > steps + 1)
            if kill % 3 == 1:
                wait_until(lambda: any(Path("out/checkpoints").glob(".step-*")))
            else:
                time.sleep(rng.random() * 0.6)
            kill_worker(victim := rng.choice(agents))
            if kill % 3 == 2:  # and again, while the ranks start or meet
                time.sleep(1 + rng.random() * 5)
                kill_worker(rng.choice([victim, *agents]))
    launch_all([f"{flags} --out whole"])
    assert logs().count("Resuming") >= kills - 1 and len(os.listdir("out/checkpoints")) == 2
    assert untimed("out") == untimed("whole") and same_weights("out", "whole")
    assert metrics("out", "samples.jsonl") == metrics("whole", "samples.jsonl")


@pytest.mark.slow
def test_rank_1_is_killed_while_rank_0_is_busy(fresh):
    """Only rank 1's agent sees a failure, so the two count different numbers of restarts."""
    flags = job("grpo", fresh)
    reward_that(
        "print('restarts ' + os.environ['TORCHELASTIC_RESTART_COUNT'])\n"
        "    if steps == 2 and os.environ['RANK'] == '0' and not Path('busy').exists():\n"
        "        Path('busy').write_text(str(os.getppid())); time.sleep(5)"
    )
    with two_agents(flags, ELASTIC) as agents:
        wait_until(lambda: Path("busy").exists() and Path("busy").read_text())
        kill_worker(next(agent for agent in agents if agent.pid != int(Path("busy").read_text())))
    assert [line["step"] for line in metrics()] == [1, 2, 3] and "Resuming out after step 2" in logs()


SLURM = {
    "scontrol": "echo 127.0.0.1; echo another",
    "srun": 'echo "$@" > command.txt; "$@" & "$@" && wait $!',
    "torchrun": f'exec "{sys.executable}" -m torch.distributed.run "$@"',
}


@pytest.mark.slow
def test_the_slurm_script_runs_the_docs_command_on_two_machines_of_two_ranks(fresh):
    Path("train.py").symlink_to(ROOT / "train.py")
    for name, text in SLURM.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    env = dict(SLURM_JOB_NUM_NODES="2", SLURM_GPUS_ON_NODE="2", SLURM_JOB_ID="7", PORT=str(free_port()))
    env = os.environ | PATHS | env | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    command = ["bash", ROOT / "docs/examples/slurm.sh", *words(job("sft", fresh))]
    assert "on 4 x cpu, float32, sharded" in subprocess.check_output(command, env=env, text=True, timeout=200)
    fit(job("sft", fresh))
    assert_same_run("runs/7", "out")
    documented = re.search(r"(?s)torchrun --nnodes.*?--out", (ROOT / "docs/scaling.md").read_text())[0]
    flags = re.findall(r"--[\w-]+", documented)
    assert re.findall(r"--[\w-]+", Path("command.txt").read_text())[: len(flags)] == flags
