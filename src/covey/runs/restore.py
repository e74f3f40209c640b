"""Opens what a user names for sampling or scoring: a run, one of its checkpoints, or any model."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.config.layers import Settings, escape, expand, nest, overlay
from covey.config.model import ModelConfig, is_hub_name
from covey.config.schema import Config
from covey.config.text import parse_override
from covey.config.turns import TurnsConfig
from covey.errors import UserError
from covey.recipe.base import Recipe
from covey.runs import remembered
from covey.runs.settings import UNUSED_IN_EVAL, UNUSED_IN_GENERATE, load_config, load_run

if TYPE_CHECKING:
    import torch

    from covey.policy.base import Policy

log = logging.getLogger(__name__)

Overrides = Iterable[str | Settings]


@dataclass(frozen=True)
class Saved:
    recipe: Recipe[Any]
    config: Config
    """The whole run's, with the user's overrides."""
    weights: Path | None = None
    """A run's `final/` or checkpoint. None for a model on its own."""
    run: Path | None = None
    copy: Path | None = None
    """An export, or a `final/` away from its run."""
    unchecked: dict[str, str] = field(default_factory=dict)
    """Digests of the weights from which training started. Each is removed once it has been checked."""

    @property
    def stage(self) -> tuple[str, Config]:
        """The stage that left these weights."""
        stages = list(self.config.by_stage().items())
        if self.weights and (self.weights / "state.json").exists():
            from covey.runs.checkpoints import Checkpoint

            return stages[Checkpoint(self.weights).state["stage"]]  # type: ignore[no-any-return]
        return stages[-1]

    def without_tools(self) -> Saved:
        """Tools have no weights, and those that were given from Python are gone."""
        return replace(self, config=self.config.model_copy(update={"turns": TurnsConfig()}))

    def load(self, device: torch.device) -> Policy:
        """The policy, with trained weights at full precision. It has not yet entered a stage."""
        from covey.runs.checkpoints import Checkpoint

        config = self.config.model_copy(update={"model": self._model()})
        self.check_base()
        if folder := self._folder:
            return self.recipe.load(config, folder, device)
        policy = self.recipe.build(config, device)
        if self.weights:
            Checkpoint(self.weights).fill({f"weights/{n}": w for n, w in policy.named_parameters() if w.requires_grad})
        return policy

    def check_base(self) -> None:
        """Refuses if the weights that load from outside the run are not those with which it was trained."""
        if not self.unchecked or (self._folder and (self._folder / "config.json").exists()):
            return
        from covey.model.identity import weight_digests

        model = self._model()
        for label, digest in weight_digests(model, self.recipe.footprint(self.config).companions).items():
            # A saved adapter has taken the place of any from which the run started.
            if label.endswith("adapter") and model.name == str(self._folder):
                continue
            if self.unchecked.get(label, digest) != digest and "model" not in self.config.output.accept_changes:
                raise UserError(
                    f"model.name: the {label} ({model.base or model.name}) has other weights than when "
                    f"{self.run or self.copy} was trained. Restore them, "
                    "or add output.accept_changes=[model] to use these."
                )
            self.unchecked.pop(label, None)

    @property
    def _folder(self) -> Path | None:
        """What `Policy.save` wrote, if that is what is opened."""
        return self.copy or (self.weights if self.weights and not (self.weights / "state.json").exists() else None)

    def _model(self) -> ModelConfig:
        """A saved model holds its own adapter settings. A run's config knows best where its base lies."""
        from covey.model.origin import ADAPTER_CONFIG, find_origin

        model, folder = self.config.model, self._folder
        own: dict[str, Any] = {"name": str(folder), "lora": None, "tokenizer": None}
        if folder and (folder / "config.json").exists():
            return model.model_copy(update=own | {"revision": None, "base": None})
        if not (folder and (folder / ADAPTER_CONFIG).exists()):
            return model.model_copy(update={"lora": None}) if find_origin(model).adapter else model
        if model.base is None and (is_hub_name(model.name) or Path(model.name).is_dir()):
            base = find_origin(model).base
            own |= {"base": base.name, "revision": base.revision}
        return model.model_copy(update=own)


def find_saved(source: str | Path, overrides: Overrides = (), unused: Iterable[str] = UNUSED_IN_EVAL) -> Saved:
    """A run's variables need not be set in the settings that are `unused`."""
    path = Path(source).expanduser().absolute()
    is_final = path.name == "final" and not (path / "checkpoints").is_dir()  # A run may have that name too.
    run = path.parent if is_final else path.parent.parent if path.parent.name == "checkpoints" else path
    # A run's config names code to run, so a downloaded model must not pass for one.
    is_model = any((run / name).exists() for name in ("config.json", "adapter_config.json", remembered.FILE))
    if is_model or not path.is_dir() or not (run / "config.yaml").is_file() or not (run / "metrics.jsonl").is_file():
        return _find_model(str(path) if path.is_dir() else str(source), overrides)
    recipe, config = load_run(run, overrides := list(overrides), unused)
    weights = _weights(run, path)
    # The template's source may have changed or gone since the model was saved with it.
    if config.model.chat_template and (template := weights / "chat_template.jinja").exists():
        recipe, config = load_run(run, [{"model.chat_template": escape(str(template))}, *overrides], unused)
    return Saved(recipe, config, weights, run, unchecked=_digests(run))


def open_policy(source: str | Path, overrides: Overrides = ()) -> tuple[Recipe[Any], Config, Policy]:
    return open_saved(find_saved(source, overrides, UNUSED_IN_GENERATE))


def open_saved(saved: Saved, tools: bool = True) -> tuple[Recipe[Any], Config, Policy]:
    """The recipe, the settings of the last stage trained, and the policy in its compute type."""
    from covey.model.loading import plan_context
    from covey.ranks.hardware import compute_dtype
    from covey.ranks.world import local_device
    from covey.training.weights import Weights

    device, (name, config) = local_device(), saved.stage
    policy = (saved if tools else saved.without_tools()).load(device)
    policy.enter_stage(name)
    plan_context([policy], saved.config)
    Weights(policy.requires_grad_(False), compute_dtype(config.model.dtype, device))
    return saved.recipe, config, policy


def _find_model(name: str, overrides: Overrides) -> Saved:
    layers = [parse_override(item) if isinstance(item, str) else nest(item) for item in overrides]
    given = reduce(overlay, layers, Settings())
    folder = _download(name, given) if is_hub_name(name) else Path(name)
    if folder is None or not (folder / remembered.FILE).is_file():
        recipe, config = load_config("grpo", [{"model.name": escape(name)}, *layers])
        config.model.check_files()
        return Saved(recipe, config)
    record = remembered.Remembered.read(folder / remembered.FILE)
    recipe, config = load_config("grpo", [{"model.name": escape(name)}, record.layer(given, name), *layers])
    log.info("%s is opened with the recipe %s, and the settings in its %s.", name, config.recipe, remembered.FILE)
    return Saved(recipe, config, copy=folder, unchecked=dict(record.digests))


def _download(name: str, given: Mapping[str, Any]) -> Path | None:
    """The folder of a hub model that covey saved. A recipe may have put files of its own in it."""
    from huggingface_hub import snapshot_download

    from covey.model.origin import Repository, explaining

    revision = (
        expand(given["model"].get("revision"), "model.revision") if isinstance(given.get("model"), dict) else None
    )
    with explaining(name):
        file = Repository(name, revision and str(revision)).file(remembered.FILE)
        return file and Path(snapshot_download(name, revision=file.parent.name, ignore_patterns=["*.gguf"]))


def _digests(run: Path) -> dict[str, str]:
    from covey.runs.manifest import Manifest

    return dict(Manifest(run).read().get("identity", {}).get("model", {}))


def _weights(run: Path, named: Path) -> Path:
    from covey.runs.checkpoints import Checkpoint, newest_sound
    from covey.runs.final import is_current

    if named.parent.name == "checkpoints" and named != run:
        Checkpoint(named).verify()
        return named
    if is_current(run):
        return run / "final"
    if named != run:
        log.warning("%s is from before the run was extended. Give %s for its newest weights.", named, run)
        return named
    if (checkpoint := newest_sound(run)) is None:
        raise UserError(f"{run} has saved no weights yet. Wait for its first checkpoint (output.save_every).")
    log.warning("The run is unfinished, so its newest checkpoint is used: %s", checkpoint.folder.name)
    return checkpoint.folder
