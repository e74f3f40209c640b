"""Opens what a user names for sampling or scoring: a run, one of its checkpoints, or any model."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.config.layers import Settings
from covey.config.load import load_config
from covey.config.schema import Config
from covey.errors import UserError
from covey.recipe import Recipe

if TYPE_CHECKING:
    import torch

    from covey.policy import Policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Saved:
    recipe: Recipe[Any]
    config: Config
    """The whole run's, with the user's overrides."""
    weights: Path | None
    """`final/` or a checkpoint. None for a model that no run made."""

    @property
    def stage(self) -> tuple[str, Config]:
        """The stage that left these weights."""
        stages = list(self.config.by_stage().items())
        if self.weights and (self.weights / "state.json").exists():
            from covey.training.checkpoints import Checkpoint

            return stages[Checkpoint(self.weights).state["stage"]]  # type: ignore[no-any-return]
        return stages[-1]

    def load(self, device: torch.device) -> Policy:
        """The policy, with trained weights at full precision. It has not yet entered a stage."""
        from covey.training.checkpoints import Checkpoint

        if self.weights and not (self.weights / "state.json").exists():
            return self.recipe.load(self.config, self.weights, device)
        policy = self.recipe.build(self.config, device)
        if self.weights:
            Checkpoint(self.weights).fill({f"weights/{n}": w for n, w in policy.named_parameters() if w.requires_grad})
        return policy


def find_saved(source: str | Path, overrides: Iterable[str | Settings] = ()) -> Saved:
    path = Path(source).expanduser().absolute()
    run = path.parent if path.name == "final" else path.parent.parent if path.parent.name == "checkpoints" else path
    if not path.is_dir() or not (run / "config.yaml").is_file() or not (run / "metrics.jsonl").is_file():
        recipe, config = load_config("grpo", [{"model.name": str(source)}, *overrides])
        config.model.check_files()
        return Saved(recipe, config, None)
    recipe, config = load_config(run / "config.yaml", [{"output.dir": str(run)}, *overrides])
    return Saved(recipe, config, _newest_weights(run) if path == run else path)


def open_policy(source: str | Path, overrides: Iterable[str | Settings] = ()) -> tuple[Recipe[Any], Config, Policy]:
    """The recipe, the settings of the last stage trained, and the policy in its compute type."""
    saved = find_saved(source, overrides)

    from covey.model.hardware import compute_dtype
    from covey.training.weights import Weights
    from covey.training.world import local_device

    device, (name, config) = local_device(), saved.stage
    policy = saved.load(device)
    policy.enter_stage(name)
    Weights(policy.requires_grad_(False), compute_dtype(config.model.dtype, device))
    return saved.recipe, config, policy


def _newest_weights(run: Path) -> Path:
    from covey.training.checkpoints import find_checkpoints

    checkpoints = find_checkpoints(run)
    # A run that was extended keeps its old `final/` until it ends again.
    if (run / "final").is_dir() and (not checkpoints or checkpoints[-1].state["ended"]):
        return run / "final"
    if not checkpoints:
        raise UserError(f"{run} has saved no weights yet. Wait for its first checkpoint (output.save_every).")
    log.info("The run is unfinished, so its newest checkpoint is used: %s", checkpoints[-1].folder.name)
    return checkpoints[-1].folder
