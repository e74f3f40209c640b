"""The sbatch script of a run."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from covey import storage
from covey.config.layers import Settings, has_variables, map_texts
from covey.config.references import with_resolved
from covey.config.schema import Config
from covey.config.stored import stored_form
from covey.errors import RunError, UserError
from covey.launchers.resources import requests
from covey.masking import credentials
from covey.report.redaction import names_secret

_WARNING_SECONDS = 600

_RENDEZVOUS = """\
export MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"
export MASTER_PORT="$((20000 + SLURM_JOB_ID % 10000))"
export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}"
"""

_SUPERVISION = """\
run=$!

# Slurm signals this shell alone, and a signal cuts `wait` short.
trap 'woken=1; kill -USR1 "$run"' USR1
trap 'woken=1' TERM
woken=1
while [ -n "$woken" ]; do
    woken=
    wait "$run"
    status=$?
done
"""

_REQUEUE = """
# This status means that the run has saved and stopped for the time limit.
if [ "$status" -eq "$((128 + $(kill -l USR1)))" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
"""


def write_script(config: Config) -> tuple[str, list[str]]:
    """The script, which holds the settings as they now stand, and the options for sbatch's own command line.

    sbatch expands nothing in a script, so an option that comes from `${NAME}` cannot be written there.
    """
    settings, options = _snapshot(config), _options(config)
    late = {name: value for name, value in _as_written(settings).items() if has_variables(value)}
    options = {name: value for name, value in options.items() if value is not None and value is not False}
    several = config.parallel.nodes > 1
    command = [*(["srun", "--wait=120"] if several else []), sys.executable, "-m", "covey", "train", "--"]
    arguments = [config.recipe, *(f"{key}={_one_line(value)}" for key, value in settings.items() if key != "recipe")]
    script = "".join(
        [
            "#!/bin/bash\n",
            *(_directive(name, value) for name, value in options.items() if name not in late),
            *(f"# Given on sbatch's command line: --{name}={_one_line(value)}\n" for name, value in late.items()),
            f"\ncd {shlex.quote(str(Path.cwd()))} || exit\n",
            _RENDEZVOUS if several else "",
            " \\\n    ".join([shlex.join(command), *map(shlex.quote, arguments)]) + " &\n",
            _SUPERVISION,
            _REQUEUE if "requeue" in options else "",
            'exit "$status"\n',
        ]
    )
    _refuse_secrets(script, settings)
    return script, [f"--{name}={options[name]}" for name in late]


def submit(script: str, options: list[str], config: Config) -> tuple[str, Path]:
    """Stores the script in the run folder and queues it. Returns the job's id and the script's path."""
    path = Path(config.output.dir) / "slurm" / "job.sbatch"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.read_bytes() != script.encode():  # An earlier job's, which may have been edited.
            path.rename(storage.unused(path, "old"))
        path.write_text(script, encoding="utf-8")
        # Slurm makes no folder for the log, and a job without one dies in silence.
        if config.slurm.output and "%" not in str(logs := Path(config.slurm.output).parent):
            logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write to {error.filename}: {error.strerror}. Check output.dir and slurm.output."
        ) from None
    try:
        result = subprocess.run(["sbatch", "--parsable", *options, path], capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise UserError(f"There is no sbatch here. Submit {path} from a login node of the cluster.") from None
    if result.returncode:
        raise RunError(f"sbatch refused {path}: {result.stderr.strip()}")
    return result.stdout.strip().partition(";")[0], path


def _snapshot(config: Config) -> Settings:
    """Numbers are fixed now, since the job's size follows from them. Other variables are expanded in the job."""
    settings = with_resolved(stored_form(config), always=True)
    # A resumed run keeps its own value for each of these that is not given.
    given = {key: value for key, value in settings["output"].items() if key in config.output.model_fields_set}
    if "lr" not in config.train.model_fields_set:
        # The job finds out whether a hub name holds an adapter, which has another default.
        default = settings["train"].pop("lr")
        for name, changes in config.stages.items():
            if changes and "lr" in (changes.get("train") or {}):
                settings["stages"][name].setdefault("train", {}).setdefault("lr", default)
    return settings | {"output": given}


def _one_line(value: Any) -> str:
    """JSON, with YAML's escapes for what it leaves unprintable."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(sign if sign.isprintable() else sign.encode("unicode_escape").decode() for sign in text)


def _as_written(settings: Settings) -> Settings:
    """The options whose text comes straight from a setting."""
    slurm, folder = settings["slurm"], settings["output"]["dir"]
    renamed = {"job-name": slurm["job_name"], "mem": slurm["memory"], "gres": slurm["gpus"] and f"gpu:{slurm['gpus']}"}
    options = {name: slurm[name] for name in ("partition", "qos", "account", "time")} | renamed
    return dict(options | {"output": slurm["output"] or f"{folder}/slurm/%j.log"} | slurm["options"])


def _options(config: Config) -> dict[str, str | int | None]:
    slurm = config.slurm
    # A warning that came as the job began would have it requeue for ever.
    warning = min(_WARNING_SECONDS, _seconds(slurm.time) // 4) if slurm.time else 0
    options: dict[str, str | int | None] = {
        "job-name": slurm.job_name,
        "partition": slurm.partition,
        "qos": slurm.qos,
        "account": slurm.account,
        "time": slurm.time,
        "nodes": config.parallel.nodes,
        "ntasks-per-node": 1,
        **requests(config),
        "output": slurm.output or f"{config.output.dir.replace('%', '%%')}/slurm/%j.log",
        "open-mode": "append",
        "signal": f"B:USR1@{warning or _WARNING_SECONDS}",
        "requeue": not slurm.options.get("no-requeue"),
    }
    return options | slurm.options


def _seconds(time: str) -> int:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _directive(name: str, value: object) -> str:
    """sbatch reads these lines itself, with its own quoting: a backslash escapes, and nothing is expanded."""
    if value is True:
        return f"#SBATCH --{name}\n"
    text = str(value)
    if not text.isprintable():
        raise UserError(f"sbatch's --{name} must be one line of text, not {text!r}. Change the setting that gives it.")
    if not re.fullmatch(r"[\w%@:,./=+-]+", text, re.ASCII):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}={text}\n"


def _refuse_secrets(script: str, settings: Settings) -> None:
    """Slurm keeps its own copy of the script."""
    fix = "Export it, and write '${NAME}' in its place (in single quotes in a shell), so that the job expands it."
    for name, value in credentials(shortest=8).items():
        if value in script:
            raise UserError(f"The job script would hold the value of {name}. {fix}")

    def refuse(text: str, key: str) -> None:
        if text and names_secret(key) and not has_variables(text):
            raise UserError(f"{key}: the job script would hold this secret. {fix}")

    map_texts(settings, refuse)
