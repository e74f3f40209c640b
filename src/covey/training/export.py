"""A run's model as Transformers loads it, with no need of covey or PEFT."""

import logging
import shutil
from pathlib import Path

from covey.errors import UserError
from covey.training import storage
from covey.training.restore import find_saved

log = logging.getLogger(__name__)


def export_model(run: Path, output: Path | None, bfloat16: bool) -> Path:
    # An adapter's change is often below bfloat16's resolution, so the merge is made in float32.
    saved = find_saved(run, ["model.dtype=float32"]) if run.is_dir() else None
    if saved is None or saved.weights is None:
        raise UserError(f"{run} is not a run folder or a checkpoint. Give the run's output.dir.")
    output = (output or Path(saved.config.output.dir) / "merged").absolute()
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} already exists. Remove it, or name another folder with --output.")

    import torch

    policy = saved.load(torch.device("cpu"))
    if not any(weight.requires_grad for weight in policy.network.parameters()):
        raise UserError(f"{run} trained parts beside a frozen model, so nothing can be merged. Use covey generate.")
    if hasattr(policy.network.model, "merge_and_unload"):
        policy.network.model = policy.network.model.merge_and_unload()
    if bfloat16:
        policy.network.to(torch.bfloat16)
    with storage.explaining_write(output):
        shutil.rmtree(storage.draft(output), ignore_errors=True)
        storage.draft(output).mkdir(parents=True)
        policy.save(storage.draft(output))
        storage.commit(output)
    if policy.interventions:
        log.info("The recipe's interventions act only through covey generate and covey eval on the run itself.")
    return output
