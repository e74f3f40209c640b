"""A whole run: stage after stage, with evaluation and resumption."""

from __future__ import annotations

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from covey import stopping, storage
from covey.config.schema import Config
from covey.evaluation.sets import describe_set
from covey.masking import mask
from covey.model.identity import weight_digests
from covey.model.origin import pin_revision
from covey.ranks.hardware import keep_freed_memory
from covey.ranks.peak_memory import peak_memory_gib
from covey.ranks.world import World, joined
from covey.recipe.base import Recipe
from covey.report.reporters import Reporters
from covey.report.rollout_log import log_rollouts
from covey.runs.checkpoints import Checkpoint, newest_sound
from covey.runs.final import save_final
from covey.runs.folder import RunFolder
from covey.runs.identity import Identity, stage_digests
from covey.runs.rates import with_adapter_rates
from covey.runs.remembered import remember
from covey.runs.saver import Position, Saver
from covey.runs.startup import Setup
from covey.tasks.base import Task
from covey.training.stage import Stage
from covey.training.trainer import Trainer

log = logging.getLogger(__name__)


def run(
    recipe: Recipe[Any], config: Config, request: stopping.StopRequest, write_data: Callable[[Path], None] | None
) -> None:
    keep_freed_memory()
    folder = RunFolder(Path(config.output.dir))
    with joined() as world, _own_random_state(), ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(folder.locked()))
        config = config.model_copy(update=world.on_main(partial(_settled, folder, config)))
        complete = world.on_main(lambda: folder.admit(config))
        checkpoint = newest_sound(folder.path, world)
        if write_data:
            world.on_main(lambda: folder.place_data(write_data, "data" in config.output.accept_changes))
            for stage in config.by_stage().values():
                stage.check_files()
        # With its last checkpoint a finished run goes on to have its rows, code and weights compared.
        last = checkpoint and checkpoint.state["ended"] and checkpoint.position[0] == len(config.by_stage()) - 1
        if complete and not last:
            log.info("The run in %s is complete.", folder.path)
            return
        footprint = recipe.footprint(config)
        weights = world.on_main(lambda: weight_digests(config.model, [*footprint.companions, *footprint.frozen]))
        world.on_main(lambda: recipe.prepare(config, world.device))
        setup = Setup(recipe, config, world)
        reporters = stack.enter_context(closing(Reporters(config, world.is_main)))
        saver = stack.enter_context(closing(Saver(config.output, world)))
        identity = Identity(folder, config, weights)
        _Run(setup, config, world, folder, identity, saver, reporters, complete).train(checkpoint)


def _settled(folder: RunFolder, config: Config) -> dict[str, Any]:
    """The sections that depend on the stored run, or on where the hub's branch points now."""
    stored = folder.stored.model if folder.stored else None
    model = pin_revision(config.model, stored).resuming(stored)
    rated = with_adapter_rates(config.model_copy(update={"model": model}), ask_hub=True)
    return {"output": folder.output(config.output), "model": model, "train": rated.train, "stages": rated.stages}


@contextmanager
def _own_random_state() -> Iterator[None]:
    """A run seeds the global generators, which are its caller's too."""
    with ExitStack() as stack, torch.random.fork_rng(range(torch.cuda.device_count())):
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


@dataclass
class _Run:
    setup: Setup
    config: Config
    world: World
    folder: RunFolder
    identity: Identity
    saver: Saver
    reporters: Reporters
    complete: bool
    """Whether `final/` already holds the end of this run."""
    _facts: dict[str, Any] = field(default_factory=dict)
    """What each of the stage's evaluation rows says of its prompts."""

    def train(self, checkpoint: Checkpoint | None) -> None:
        resumed = checkpoint.position[0] if checkpoint else 0
        for name, config in list(self.config.by_stage().items())[resumed:]:
            stage = self.setup.enter(name, config)
            task, held_out = self.setup.training_task(stage), self.setup.task(stage, "eval")
            self.setup.screen(stage, task, held_out)
            self._facts = self._describe(stage, task, held_out) if held_out else {}
            with self.setup.trainer(stage, task) as trainer:
                trainer.optimizer.allocate()
                self._begin(trainer, checkpoint, first=stage.index == resumed)
                self._train_stage(trainer, held_out)
        if not self.complete:
            save_final(self.folder.path, self.world, self.saver.position.step, self._write_final)
        self.world.on_main(lambda: log.info("The trained model is in %s", self.folder.path / "final"))

    def _describe(self, stage: Stage[Any], task: Task, held_out: Task) -> dict[str, Any]:
        tasks = self.setup.all_training_tasks(stage, task)
        return self.world.on_main(lambda: describe_set(stage.config, held_out, tasks))

    def _begin(self, trainer: Trainer, checkpoint: Checkpoint | None, first: bool) -> None:
        """Nothing in the folder changes until the run is known to be the same one, and its checkpoint has loaded."""
        name, task = trainer.stage.name, trainer.task
        digests = self.world.on_main(lambda: stage_digests(trainer.config, task))
        if first and checkpoint:
            self.world.on_main(lambda: self.identity.require(name, task, digests, checkpoint.state))
            self.saver.restore(trainer, checkpoint)
        else:
            self.saver.position = Position(self.saver.position.step, evaluated=not first)
        self.world.on_main(lambda: self.identity.record(name, digests, self.saver.position.step))
        if first:
            self.world.on_main(lambda: self.folder.begin(self.config, checkpoint, self.complete))

    def _train_stage(self, trainer: Trainer, held_out: Task | None) -> None:
        stage, saver, every = trainer.stage, self.saver, trainer.config.eval.every
        if not saver.position.evaluated and not stage.step:
            with saver.saving_on_stop(trainer):
                self._evaluate(stage, held_out, "start")
            saver.position = Position()
        if stage.step < trainer.steps or not saver.position.evaluated:
            self.reporters.begin(stage.name, stage.step, trainer.steps)
        while stage.step < trainer.steps or not saver.position.evaluated:
            with saver.saving_on_stop(trainer):
                if saver.position.evaluated:
                    self._take_step(trainer)
                ended = stage.step >= trainer.steps
                due = ended or (every and stage.step % every == 0)
                score = self._evaluate(stage, held_out, stage.name) if due else None
            saver.position = Position(saver.position.step, score=score, ended=ended)
            saver.save_if_due(trainer)

    def _take_step(self, trainer: Trainer) -> None:
        metrics, groups = trainer.step(self.saver.saved)
        # A reward's label is a setting, and may come from a variable.
        metrics = {mask(key) if "/" in key else key: value for key, value in metrics.items()}
        step = self.saver.position.step + 1
        row = {"step": step, "stage": trainer.stage.name, **metrics, "peak_memory_gib": peak_memory_gib(self.world)}
        self.world.on_main(lambda: self.folder.append("metrics.jsonl", row))
        self.saver.position = Position(step, evaluated=False)
        if self.config.output.log_rollouts and trainer.samples:
            self.world.on_all(partial(self._log_rollouts, trainer.stage, step, groups))
        self.reporters.step(row)

    def _log_rollouts(self, stage: Stage[Any], step: int, groups: list[Any]) -> None:
        with storage.explaining_write(self.folder.path / "rollouts"):
            log_rollouts(stage.folder / "rollouts", stage.name, step, self.world.rank, groups, stage.policy.replies)

    def _evaluate(self, stage: Stage[Any], held_out: Task | None, label: str) -> float | None:
        if held_out is None:
            return None
        with stopping.abandonable(self.world.gather):
            stopping.check()
            row = {"stage": label, "step": self.saver.position.step, **self.setup.evaluate(stage, held_out)}
            stopping.check()
        row.pop("scores", None)  # Each prompt's own score serves only `covey eval`'s paired comparison.
        self.world.on_main(lambda: self.folder.append("evals.jsonl", row | self._facts))
        self.reporters.evaluation(row | self._facts)
        score: float | None = row["score"]
        return score

    def _write_final(self, draft: Path) -> None:
        self.setup.learner.save(draft)
        if self.world.is_main:
            remember(self.setup.recipe, self.config, draft, self.identity.model)
            self.reporters.finish(draft)
