"""The sbatch script of a run."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from covey.config.layers import escape
from covey.config.schema import Config
from covey.errors import RunError, UserError

_WARNING_SECONDS = 600
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|(API|ACCESS)_KEY)$", re.IGNORECASE)
_SECRET_SETTING = re.compile(
    r"""(\b(auth_|use_auth_|hf_|access_)?token|api_key|password|secret)["']?\s*[=:]\s*+["']?+(?!\$\{)""", re.IGNORECASE
)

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


def write_script(source: str, overrides: Sequence[str], config: Config) -> str:
    """The script runs the user's own command, so `${NAME}` is expanded in the job and its value is never written."""
    options = _options(config)
    command = [
        sys.executable,
        "-m",
        "covey",
        "train",
        "--",
        source,
        *overrides,
        f"output.dir={escape(config.output.dir)}",
    ]
    several = config.parallel.nodes > 1
    if several:
        command = ["srun", "--wait=120", *command]
    script = "".join(
        [
            "#!/bin/bash\n",
            *(_directive(name, value) for name, value in options.items() if value is not None and value is not False),
            f"\ncd {shlex.quote(str(Path.cwd()))} || exit\n",
            _RENDEZVOUS if several else "",
            f"{shlex.join(command)} &\n",
            _SUPERVISION,
            _REQUEUE if options["requeue"] else "",
            'exit "$status"\n',
        ]
    )
    _refuse_secrets(script, overrides)
    return script


def submit(script: str, config: Config) -> tuple[str, Path]:
    """Stores the script in the run folder and queues it. Returns the job's id and the script's path."""
    path = Path(config.output.dir) / "slurm" / "job.sbatch"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(script, encoding="utf-8")
        # Slurm makes no folder for the log, and a job without one dies in silence.
        if config.slurm.output and "%" not in str(logs := Path(config.slurm.output).parent):
            logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write to {error.filename}: {error.strerror}. Check output.dir and slurm.output."
        ) from None
    try:
        result = subprocess.run(["sbatch", "--parsable", path], capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise UserError(f"There is no sbatch here. Submit {path} from a login node of the cluster.") from None
    if result.returncode:
        raise RunError(f"sbatch refused {path}: {result.stderr.strip()}")
    return result.stdout.strip().partition(";")[0], path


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
        "gres": f"gpu:{slurm.gpus}" if slurm.gpus else None,
        "cpus-per-task": slurm.cpus,
        "mem": slurm.memory,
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


def _directive(name: str, value: str | int) -> str:
    """sbatch reads these lines itself, with its own quoting: a backslash escapes, and nothing is expanded."""
    if value is True:
        return f"#SBATCH --{name}\n"
    text = str(value)
    if not text.isprintable():
        raise UserError(f"sbatch's --{name} must be one line of text, not {text!r}. Change the setting that gives it.")
    if not re.fullmatch(r"[\w%@:,./=+-]+", text, re.ASCII):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}={text}\n"


def _refuse_secrets(script: str, overrides: Sequence[str]) -> None:
    mend = "Export it, and write '${NAME}' in single quotes where it is needed, so that the job expands it."
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= 8 and value in script:
            raise UserError(f"The job script would hold the value of {name}. {mend}")
    for override in overrides:
        if _SECRET_SETTING.search(override):
            raise UserError(f"{override.partition('=')[0]}: the job script would hold this secret. {mend}")
