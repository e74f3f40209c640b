import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from covey.config.load import load_config
from covey.launchers import slurm
from tests.launchers import jobs

AWKWARD = "a b'c\"d $(touch made) `touch made`; \\ #e"


def write_program(path, body):
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """A folder at the front of PATH, for stand-ins."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "bin"


def script_for(*overrides):
    return slurm.write_script("grpo", overrides, load_config("grpo", overrides)[1])


def test_a_dry_run_prints_the_directives_and_writes_nothing(cli, tmp_path):
    settings = ["slurm.time=48:00:00", "slurm.gpus=8", "parallel.processes=8", "parallel.nodes=4", "slurm.memory=256G"]
    options = "slurm.options={exclusive: true, constraint: 'a&b', open-mode: false}"

    status, script, _ = cli("submit", "grpo", "--dry-run", *settings, options, f"output.dir={tmp_path}/100%")

    assert status == 0
    assert [line.removeprefix("#SBATCH --") for line in script.splitlines() if line.startswith("#SBATCH")] == [
        *("job-name=covey", "time=48:00:00", "nodes=4", "ntasks-per-node=1", "gres=gpu:8", "mem=256G"),
        *(f"output={tmp_path}/100%%/slurm/%j.log", "signal=B:USR1@600", "requeue", "exclusive", 'constraint="a&b"'),
    ]
    assert "\nsrun " in script
    assert not list(tmp_path.iterdir())


def test_user_values_reach_the_command_as_they_are(programs, monkeypatch):
    fake = write_program(programs / "python", f"printf '%s\\0' \"$@\" > {programs}/arguments")
    monkeypatch.setattr(sys, "executable", str(fake))
    override = f"data.system_prompt={AWKWARD}\nnext line"

    subprocess.run(["bash", "-c", script_for(override, f"slurm.job_name={AWKWARD}")], check=True)

    assert override in (programs / "arguments").read_text().split("\0")
    assert not (programs.parent / "made").exists()


@pytest.mark.parametrize(
    ("options", "status", "requeues"), [("{}", 138, True), ("{}", 1, False), ("{no-requeue: true}", 138, False)]
)
def test_the_job_requeues_only_after_saving_for_the_time_limit(programs, monkeypatch, options, status, requeues):
    status = 128 + signal.SIGUSR1 if status == 138 else status
    saving = f"trap 'sleep 0.2; exit {status}' USR1; sleep 0.1; touch ready; while sleep 0.05; do :; done"
    monkeypatch.setattr(sys, "executable", str(write_program(programs / "python", saving)))
    write_program(programs / "scontrol", 'echo "$@" > asked')

    with subprocess.Popen(["bash", "-c", script_for(f"slurm.options={options}")]) as job:
        jobs.wait_for((programs.parent / "ready").exists, 20)
        job.send_signal(signal.SIGUSR1)

    asked = programs.parent / "asked"
    assert job.returncode == status
    assert (asked.exists() and asked.read_text()) == (requeues and "requeue 7\n")


@pytest.mark.parametrize(
    ("time", "warning"), [("20", 300), ("20:40", 310), ("0:08:00", 120), ("0-0:04", 60), ("2-0", 600)]
)
def test_a_short_job_is_warned_a_quarter_before_its_limit(time, warning):
    assert f"--signal=B:USR1@{warning}\n" in script_for(f"slurm.time={time}")


def test_a_variable_is_left_for_the_job_to_expand(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-for-this-test")

    script = script_for("model.processor_kwargs.token=${HF_TOKEN}", "rollout.max_new_tokens=5")

    assert "made-up" not in script
    assert shlex.quote("model.processor_kwargs.token=${HF_TOKEN}") in script


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slurm.options.export=KEY=made-up-for-this-test", "value of HF_TOKEN"),
        ("model.processor_kwargs={token: another}", "would hold this secret"),
        ("slurm.job_name=a\nrm x", "one line"),
        ("slurm.options={'a; b': 1}", "long name"),
        ("slurm.time=two days", "hours:minutes:seconds"),
    ],
)
def test_secrets_and_stray_lines_are_refused(cli, monkeypatch, override, message):
    monkeypatch.setenv("HF_TOKEN", "made-up-for-this-test")

    status, script, error = cli("submit", "grpo", "--dry-run", override)

    assert (status, script) == (2, "")
    assert message in error
    assert "made-up" not in error


def test_submitting_prints_the_job_id_or_what_sbatch_objected_to(cli, programs, tiny_run, tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(tiny_run))
    write_program(programs / "sbatch", 'test -s "$2" && echo "41;cluster"')
    assert cli("submit", "job.yaml")[:2] == (0, "41\n")

    write_program(programs / "sbatch", "echo invalid partition >&2; exit 1")
    status, _, error = cli("submit", "job.yaml")
    assert status == 1
    assert "invalid partition" in error
