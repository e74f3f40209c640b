import json
import os
import re
import signal
import subprocess
import sys

import pytest

from covey.launchers import slurm
from covey.runs.rates import with_adapter_rates
from covey.runs.settings import load_config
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


@pytest.fixture(autouse=True)
def cluster(programs):
    """Sets what `sinfo` lists: partition, cores, megabytes and resources."""

    def describe(*nodes):
        write_program(programs / "sinfo", "".join(f"echo '{node}'\n" for node in nodes))

    describe()
    return describe


def script_for(*overrides):
    return slurm.write_script(load_config("grpo", overrides)[1])[0]


def config_in_job(script, programs):
    """Runs a script, and loads what it passes to `covey train`."""
    subprocess.run(["bash", "-c", script], check=True)
    source, *overrides = (programs / "arguments").read_text().split("\0")[4:-1]
    return load_config(source, overrides)[1]


@pytest.fixture
def recording_python(programs, monkeypatch):
    fake = write_program(programs / "python", f"printf '%s\\0' \"$@\" > {programs}/arguments")
    monkeypatch.setattr(sys, "executable", str(fake))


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
    assert not (tmp_path / "100%").exists()


def test_user_values_reach_the_command_as_they_are(programs, recording_python):
    text = f"{AWKWARD}\nnext line \x85 \U0001f426 $${{HOME}}"

    config = config_in_job(script_for(f"data.system_prompt={text}", f"slurm.job_name={AWKWARD}"), programs)

    assert config.data.system_prompt == text.replace("$$", "$")
    assert not (programs.parent / "made").exists()


def test_a_job_has_the_settings_with_which_it_was_submitted(cli, programs, recording_python, tmp_path, monkeypatch):
    monkeypatch.setenv("SEED", "3")
    (tmp_path / "job.yaml").write_text("recipe: vision-r1/demo\ntrain.seed: ${SEED}\noutput.dir: run\n")
    submitted = load_config("job.yaml")[1]
    script = cli("submit", "job.yaml", "--dry-run")[1]
    (tmp_path / "job.yaml").write_text("train.lr: 1\n")
    monkeypatch.setenv("SEED", "4")

    config = config_in_job(script, programs)

    assert config.by_stage() == submitted.by_stage()
    assert config.output.model_fields_set == submitted.output.model_fields_set


GPU_NODES = ("cpu 128 512000 (null)", "gpu* 96 1024000 gpu:h100:8(S:0-1)", "small 16 102400 gpu:2,shard:8")


@pytest.mark.parametrize(
    ("nodes", "overrides", "expected"),
    [
        (GPU_NODES, "parallel.nodes=4 parallel.processes=8 slurm.gpus=8", "gres=gpu:8 cpus-per-task=64 mem=900G"),
        (GPU_NODES, "parallel.processes=8", "gres=gpu:8 cpus-per-task=64 mem=900G"),
        (GPU_NODES, "slurm.partition=small", "gres=gpu:1 cpus-per-task=8 mem=45G"),
        (GPU_NODES, "slurm.gpus=h100:2 parallel.processes=2 slurm.cpus=3", "gres=gpu:h100:2 cpus-per-task=3 mem=225G"),
        (GPU_NODES, "slurm.partition=cpu slurm.gpus=0", "cpus-per-task=8 mem=28G"),
        (GPU_NODES, "slurm.options={gpus-per-node:\t1,mem-per-gpu:\t9G}", "cpus-per-task=8"),
        (["all* 2 1 (null)"], "parallel.processes=2", "cpus-per-task=2"),
        ([], "parallel.processes=8", "gres=gpu:8 cpus-per-task=64 mem=512G"),
    ],
)
def test_a_job_asks_for_a_gpu_a_rank_and_their_share_of_a_node(cluster, nodes, overrides, expected):
    cluster(*nodes)
    script = script_for(*(override.replace("\t", " ") for override in overrides.split(" ")))
    assert re.findall(r"#SBATCH --((?:gres|cpus-per-task|mem)=.*)", script) == expected.split()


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


def test_a_variable_reaches_the_job_and_sbatch_but_not_the_script(programs, recording_python, monkeypatch):
    monkeypatch.setenv("K", "made-up-for-this-test")
    overrides = ["model.processor_kwargs.token=${K}", "slurm.options.export=ALL,K=${K}", "output.dir=runs/${K}"]
    config = load_config("grpo", overrides)[1]

    script, options = slurm.write_script(config)

    assert "made-up" not in script
    assert options == [f"--output={config.output.dir}/slurm/%j.log", "--export=ALL,K=made-up-for-this-test"]
    assert config_in_job(script, programs) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slurm.options.export=KEY=made-up-for-this-test", "value of HF_TOKEN"),
        ("model.processor_kwargs={token: another}", "would hold this secret"),
        ("slurm.job_name=a\nrm x", "one line"),
        ("slurm.options={'a; b': 1}", "long name"),
        ("parallel={processes: 8}", "need a GPU each, not 4"),
        ("slurm.time=two days", "hours:minutes:seconds"),
    ],
)
def test_secrets_and_stray_lines_are_refused(cli, monkeypatch, override, message):
    monkeypatch.setenv("HF_TOKEN", "made-up-for-this-test")

    status, script, error = cli("submit", "grpo", "--dry-run", "slurm.gpus=4", override)

    assert (status, script) == (2, "")
    assert message in error
    assert "made-up" not in error


def test_submitting_prints_the_job_id_or_what_sbatch_objected_to(cli, programs, tiny_run, tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(tiny_run))
    write_program(programs / "sbatch", 'test -s "$2" && echo "41;cluster"')
    assert cli("submit", "job.yaml")[:2] == (0, "41\n")
    (tmp_path / "run/slurm/job.sbatch").write_text("edited")

    write_program(programs / "sbatch", "echo invalid partition >&2; exit 1")
    status, _, error = cli("submit", "job.yaml")
    assert status == 1
    assert "invalid partition" in error
    assert (tmp_path / "run/slurm/job.sbatch.old").read_text() == "edited"


def test_a_job_is_left_to_choose_a_rate_that_was_not_given(programs, recording_python, tmp_path):
    stages = {"stages": {"own": {"train.lr": 1e-6}, "free": {}}}
    config = config_in_job(script_for(f"model.name={tmp_path}", stages), programs)
    (tmp_path / "adapter_config.json").write_text("{}")  # As a hub name's does, it shows only once the job runs.

    assert [stage.train.lr for stage in with_adapter_rates(config).by_stage().values()] == [1e-6, 1e-5]
