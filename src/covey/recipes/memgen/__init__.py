"""MemGen (Zhang et al. 2025, arXiv 2509.24704): a weaver writes latent memories into a frozen reasoner's context."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from covey import Recipe, UserError
from covey.kit import Footprint, require_extra, word_problems, write_rows

from . import grading, search
from .config import WEIGHTS, MemgenConfig
from .sandbox import check_sandbox

if TYPE_CHECKING:
    import torch

    from covey import Group, Parts, Policy, Prompt, Stage, Task
    from covey.kit import Importer, Table

    from .policy import MemgenPolicy

_OPERATIONS = {"+": "Add", "-": "Subtract", "*": "Multiply", "/": "Divide"}


class Memgen(Recipe[MemgenConfig]):
    config_type = MemgenConfig
    presets = Path(__file__).parent
    needs_native_sampler = "splices latent memory into its rollouts"
    remembers = (
        *("model.revision", "model.stop_tokens", "task.name", "memory.weaver.lora", "memory.trigger.lora"),
        *(f"memory.{key}" for key in ("prompt_latents", "inference_latents", "max_insertions", "delimiters", "insert")),
    )
    remembers_models = (
        "model.name",
        "model.tokenizer",
        "model.chat_template",
        "memory.weaver.name",
        "memory.trigger.name",
    )

    def policy(self, config: MemgenConfig, device: torch.device) -> Policy:
        from .policy import MemgenPolicy

        if config.turns.tool == "search":
            search.Search(config.search, config.data.encoding).check()
        return MemgenPolicy(config, device)

    def tool(self, config: MemgenConfig) -> Callable[..., Any] | None:
        return (
            search.Search(config.search, config.data.encoding)
            if config.turns.tool == "search"
            else super().tool(config)
        )

    def task(self, config: MemgenConfig, policy: Policy, split: Literal["train", "eval"]) -> Task | None:
        from .splits import read_split

        table = read_split(config, split)
        return None if table is None else self.ask(config, policy, table)

    def ask(self, config: MemgenConfig, policy: Policy, table: Table) -> Task:
        from .task import MemoryTask

        return MemoryTask(table, cast("MemgenPolicy", policy), config)

    def text_rewards(self, config: MemgenConfig) -> dict[str, Callable[..., Any]]:
        return {
            "boxed": grading.boxed,
            "code": partial(grading.code, config.code),
            "trivia": partial(grading.trivia, 0.5),
            "trivia_exact": partial(grading.trivia, 0.0),
        }

    def assemble(self, stage: Stage[MemgenConfig]) -> Parts:
        from covey.kit import centred

        from .sparsity import CountInsertions, Sparsity

        parts, memory = super().assemble(stage), stage.config.memory
        if memory.trains == "trigger" and memory.sparsity:
            parts.rewards.append(Sparsity(memory.sparsity, list(parts.rewards), stage.world))
            objective = stage.config.objective
            if objective.advantage is None and objective.settled().advantage == "standardised":
                # Standardising would blow the penalty up to full strength wherever task rewards are equal.
                parts.objective = replace(parts.objective, advantage=centred)
        parts.hooks.append(CountInsertions())
        return parts

    def evaluate(self, stage: Stage[MemgenConfig], task: Task) -> dict[str, Any]:
        """With nothing trained yet, the score is the bare reasoner's: random memories would only lower the bar."""
        from .policy import BARE

        if stage.step or not cast("MemgenPolicy", stage.policy).is_untrained(stage.learner.weights.masters):
            return super().evaluate(stage, task)
        stage.learner.enter_stage(BARE)
        try:
            return super().evaluate(stage, task)
        finally:
            stage.learner.enter_stage(stage.name)

    def check_installed(self, config: MemgenConfig) -> None:
        if config.turns.tool == "search" and config.search.passages:
            require_extra("memgen", "search.passages", "bm25s")

    def check(self, config: MemgenConfig) -> None:
        super().check(config)
        if config.model.lora:
            raise UserError(
                "model.lora: the reasoner is frozen. Set memory.weaver.lora or memory.trigger.lora instead."
            )
        if config.memory.insert == "never":
            raise UserError("memory.insert: with no memory there is nothing to train. Use `never` only to evaluate.")
        if config.memory.trains == "trigger":
            _check_trigger_stage(config)
        if config.task.name == "gpqa" and config.data.eval is None:
            raise UserError("data.eval: GPQA's Diamond questions are among its main ones. Give them, to keep them out.")
        if any(entry is not None and entry.name == "code" for entry in [*config.rewards, config.eval.reward]):
            check_sandbox(config.code)

    def prepare(self, config: MemgenConfig, device: torch.device) -> None:
        if next(iter(config.by_stage().values())).memory.trains == "trigger" and not config.memory.start_from:
            raise UserError(
                "memory.start_from: the trigger would train against a random weaver. Give a trained one, "
                "or put a stage that trains the weaver first."
            )

    def footprint(self, config: MemgenConfig) -> Footprint:
        parts = filter(None, (config.memory.weaver, config.memory.trigger))
        return Footprint(trains_model=False, companions=tuple(part.as_model(config.model) for part in parts))

    def importer(self) -> Importer:
        from .importer import MemgenImporter

        return MemgenImporter()

    def write_demo_data(self, config: MemgenConfig, folder: Path) -> None:
        train, held_out = word_problems(train=1000, held_out=100)
        write_rows(folder / "train.jsonl", [with_target(row) for row in train])
        write_rows(folder / "eval.jsonl", held_out)

    def load(self, config: MemgenConfig, folder: Path, device: torch.device) -> Policy:
        """The file is complete, so the one that its run started from is not needed."""
        memory = config.memory.model_copy(update={"start_from": str(folder / WEIGHTS)})
        return self.build(config.model_copy(update={"memory": memory}), device)

    def generate(self, config: MemgenConfig, policy: Policy, prompts: Sequence[Any]) -> list[Group]:
        from covey.kit import as_rows

        from .layouts import pose

        rows = [{**row, "prompt": pose(config.task.name, row["prompt"])} for row in as_rows(prompts)]
        return super().generate(config, policy, rows)

    def request(self, config: MemgenConfig, policy: Policy, row: dict[str, Any]) -> Prompt:
        from .layouts import pose

        return super().request(config, policy, row | {"prompt": pose(config.task.name, row["prompt"])})

    def show(self, group: Group) -> list[Any]:
        from rich.text import Text

        from covey.kit import printable

        return [
            Text.assemble(printable(rollout.text), (f"\n[insertions: {rollout.notes['insertions']}]", "dim"))
            for rollout in group.rollouts
        ]


def with_target(row: dict[str, Any]) -> dict[str, Any]:
    """A generated word problem, with a response to imitate such as `Add. 7 + 3 = 10.`"""
    return row | {"target": f"{_OPERATIONS[row['equation'].split()[1]]}. {row['equation']}."}


def _check_trigger_stage(config: MemgenConfig) -> None:
    memory = config.memory
    if memory.trigger is None:
        raise UserError("memory.trigger: a stage trains the trigger, but there is none. Name one, or drop that stage.")
    if config.train.method == "sft":
        raise UserError("train.method: the trigger has no decisions to imitate. Set it to rl for that stage.")
    if memory.insert != "auto" or not memory.max_insertions or not memory.delimiters:
        raise UserError(
            "memory.trains: the trigger would never be asked. It needs memory.insert=auto, some memory.delimiters, "
            "and memory.max_insertions above 0."
        )


RECIPE = Memgen
