"""A whole run: stage after stage, with evaluation, checkpoints and resumption."""

from __future__ import annotations

import filecmp
import logging
import shutil
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import set_seed

from covey.config.schema import Config
from covey.data.tasks import Progress, Task
from covey.errors import Interrupted, UserError
from covey.model.hardware import keep_freed_memory
from covey.recipe import Recipe
from covey.report.reporters import Reporters
from covey.report.rollout_log import log_rollouts
from covey.seeds import derive_seed
from covey.training import storage
from covey.training.checkpoints import Checkpoint, best_checkpoint, find_checkpoints, prune, save_checkpoint
from covey.training.folder import RunFolder
from covey.training.learner import Learner
from covey.training.signals import StopRequest
from covey.training.stage import Stage, assembled
from covey.training.trainer import Trainer
from covey.training.world import World, joined

log = logging.getLogger(__name__)


def run(recipe: Recipe[Any], config: Config, request: StopRequest, write_data: Callable[[Path], None] | None) -> None:
    keep_freed_memory()
    folder = RunFolder(Path(config.output.dir))
    with joined() as world, ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(folder.locked()))
        if world.on_main(lambda: folder.admit(config)):
            log.info("The run in %s is complete.", folder.path)
            return
        if write_data:
            world.on_main(lambda: _place_data(folder.path, write_data))
            for stage in config.by_stage().values():
                stage.check_files()
        world.on_main(lambda: recipe.prepare(config, world.device))
        set_seed(derive_seed(config.train.seed, "weights") % 2**32)
        learner = Learner.build(recipe, config, world)
        reporters = stack.enter_context(closing(Reporters(config, world.is_main)))
        _Run(recipe, config, learner, folder, reporters, request).train()


def _place_data(run: Path, write: Callable[[Path], None]) -> None:
    """Writes `data/`, unless a run that can be resumed has other data there."""
    folder, draft = run / "data", storage.draft(run / "data")
    with storage.explaining_write(folder):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        write(draft)
        names = [str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file()]
        changed = filecmp.cmpfiles(draft, folder, names, shallow=False)[1]
        if changed and (find_checkpoints(run) or not (run / "config.yaml").exists()):
            shutil.rmtree(draft)
            raise UserError(f"output.dir: {folder / changed[0]} holds other data. Choose another folder.")
        shutil.copytree(draft, folder, dirs_exist_ok=True)
        shutil.rmtree(draft)


def _fingerprint(task: Task) -> int:
    """A digest of a few prompts spread over the data: enough to notice a file that was replaced or reordered."""
    rows = sorted({(len(task) - 1) * part // 7 for part in range(8)})
    prompts = [task.prompt(row, Progress()) for row in rows]
    return derive_seed(*(repr((prompt.tokens, prompt.row.get("answer"))) for prompt in prompts))


class _Run:
    def __init__(
        self,
        recipe: Recipe[Any],
        config: Config,
        learner: Learner,
        folder: RunFolder,
        reporters: Reporters,
        request: StopRequest,
    ) -> None:
        self._recipe, self._config, self._learner = recipe, config, learner
        self._folder, self._reporters, self._request = folder, reporters, request
        self._world: World = learner.world
        self._step = 0
        """Steps finished, over all stages."""

    def train(self) -> None:
        checkpoint = self._world.on_main(lambda: next(reversed(find_checkpoints(self._folder.path)), None))
        resumed = checkpoint.state["stage"] if checkpoint else 0
        for index, (name, config) in list(enumerate(self._config.by_stage().items()))[resumed:]:
            self._learner.enter_stage(name)
            stage = Stage(name, index, config, self._recipe, self._learner)
            task, held_out = (self._recipe.task(config, stage.policy, split) for split in ("train", "eval"))
            for rows in (task, held_out):
                if rows is not None:
                    rows.screen()
            if task is None or not len(task):
                raise UserError(f"data.train: stage {name} has no rows to train on.")
            with assembled(stage) as parts:
                trainer = Trainer(stage, task, parts)
                trainer.optimizer.allocate()
                ended = index == resumed and self._begin(trainer, held_out, checkpoint)
                if not ended:
                    self._train_stage(trainer, held_out)
        self._save_final()

    def _begin(self, trainer: Trainer, held_out: Task | None, checkpoint: Checkpoint | None) -> bool:
        """Resumes, or scores the starting model. Returns whether the stage has nothing left to do."""
        state = checkpoint.state if checkpoint else None
        if checkpoint and state:
            self._restore(trainer, checkpoint, state)
        self._world.on_main(lambda: self._folder.begin(self._config, state))
        if state is None:
            self._evaluate(trainer.stage, held_out, "start")
        return state is not None and state["ended"] and trainer.stage.step >= trainer.steps

    def _train_stage(self, trainer: Trainer, held_out: Task | None) -> None:
        stage, output, every = trainer.stage, self._config.output, trainer.config.eval.every
        self._reporters.begin(stage.name, stage.step, trainer.steps)
        score, saved = None, False
        while stage.step < trainer.steps:
            if number := self._world.max(self._request.signal):
                if not saved:
                    self._save(trainer, score)
                raise Interrupted(f"Saved at step {self._step}. Resume with output.dir={self._folder.path}", number)
            self._take_step(trainer)
            if stage.step == trainer.steps:
                break
            score = self._evaluate(stage, held_out, stage.name) if every and stage.step % every == 0 else None
            saved = bool(output.save_every) and (stage.step % output.save_every == 0 or self._is_best(stage, score))
            if saved:
                self._save(trainer, score)
        score = self._evaluate(stage, held_out, stage.name)
        if output.save_every or find_checkpoints(self._folder.path):
            self._save(trainer, score, ended=True)

    def _take_step(self, trainer: Trainer) -> None:
        metrics, groups = trainer.step()
        self._step += 1
        row = {"step": self._step, "stage": trainer.stage.name, **metrics}
        if self._config.output.log_rollouts and trainer.config.train.method == "rl":
            with storage.explaining_write(self._folder.path / "rollouts"):
                log_rollouts(trainer.stage, self._step, groups)
        self._world.on_main(lambda: self._folder.append("metrics.jsonl", row))
        self._reporters.step(row)

    def _evaluate(self, stage: Stage[Any], held_out: Task | None, label: str) -> float | None:
        if held_out is None:
            return None
        row = {"stage": label, "step": self._step, **self._recipe.evaluate(stage, held_out)}
        row.pop("scores", None)  # Each prompt's own score serves only `covey eval`'s paired comparison.
        self._world.on_main(lambda: self._folder.append("evals.jsonl", row))
        self._reporters.evaluation(row)
        score: float | None = row["score"]
        return score

    def _is_best(self, stage: Stage[Any], score: float | None) -> bool:
        def compare() -> bool:
            best = best_checkpoint(self._folder.path, stage.index)
            return best is None or score > best.state["score"]

        return score is not None and self._world.on_main(compare)

    def _tensors(self, trainer: Trainer, optimizer: bool) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {f"weights/{name}": w for name, w in self._learner.weights.masters.items()}
        if optimizer:
            tensors |= {f"optimizer/{name}": tensor for name, tensor in trainer.optimizer.tensors().items()}
        for number, hook in enumerate(trainer.parts.hooks):
            tensors |= {f"hook{number}/{k}": v for k, v in hook.state_dict().items() if isinstance(v, Tensor)}
        return tensors

    def _save(self, trainer: Trainer, score: float | None, ended: bool = False) -> None:
        output = self._config.output
        state = {
            "stage": trainer.stage.index,
            "stage_step": trainer.stage.step,
            "step": self._step,
            "ended": ended,
            "score": score,
            "rows": len(trainer.task),
            "fingerprint": _fingerprint(trainer.task),
            "batches_drawn": trainer.batches_drawn,
            "skipped_updates": trainer.skipped_updates,
            "optimizer": not output.weights_only,
            "hooks": [
                {k: v for k, v in h.state_dict().items() if not isinstance(v, Tensor)} for h in trainer.parts.hooks
            ],
            "logs": self._folder.log_sizes(),
        }
        save_checkpoint(self._folder.path, self._world, self._tensors(trainer, not output.weights_only), state)
        self._world.on_main(lambda: prune(self._folder.path, output.keep))

    def _restore(self, trainer: Trainer, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        if state["rows"] != len(trainer.task):
            raise UserError(
                f"data.train: the run in {self._folder.path} began with {state['rows']:,} rows, and there are now "
                f"{len(trainer.task):,}. Restore the data, or choose another output.dir."
            )
        if state["fingerprint"] != _fingerprint(trainer.task):
            raise UserError(
                f"data.train: its rows, or their tokens, are not those that the run in {self._folder.path} began with. "
                "Restore the data, or choose another output.dir."
            )
        checkpoint.fill(self._tensors(trainer, state["optimizer"]))
        self._learner.weights.publish()
        for hook, values in zip(trainer.parts.hooks, state["hooks"], strict=True):
            hook.load_state_dict(hook.state_dict() | values)
        trainer.stage.step, self._step = state["stage_step"], state["step"]
        trainer.batches_drawn, trainer.skipped_updates = state["batches_drawn"], state["skipped_updates"]
        log.info("Resuming from step %d.", self._step)
        if not state["optimizer"]:
            log.warning("That checkpoint holds no optimiser state (output.weights_only), so AdamW starts afresh.")

    def _save_final(self) -> None:
        final = self._folder.path / "final"
        draft = storage.draft(final)
        with storage.explaining_write(final):
            if self._world.is_main:
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
            self._learner.save(draft)
            if self._world.is_main:
                self._reporters.finish(draft)
                storage.commit(final)
        self._world.on_main(lambda: log.info("The trained model is in %s", final))
