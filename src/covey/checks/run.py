"""Runs the checks for each stage, through the recipe's own policy, task, rewards and sampler, in one process."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from covey.checks import prompts as rows
from covey.checks.answers import check_answers
from covey.checks.findings import Finding
from covey.checks.memory import GIB, Device, check_memory
from covey.checks.shape import Shape, measure_stage
from covey.checks.trial import try_step
from covey.config.schema import Config
from covey.errors import RunError, UserError
from covey.ranks.hardware import compute_dtype, memory_bytes
from covey.ranks.world import World, local_device
from covey.recipe.base import Recipe
from covey.rewards.base import Reward
from covey.rollouts import Prompt
from covey.runs.folder import RunFolder
from covey.runs.rates import with_adapter_rates
from covey.runs.startup import Setup
from covey.tasks.base import Progress, Task
from covey.tasks.mixture import Mixture, parts_of
from covey.training.stage import Stage

_ALONE = "Run covey check on a larger device, or with a smaller model of the same family."


@dataclass(frozen=True)
class Options:
    rows: int = 200
    """Rows of each split whose prompts and gold answers are tried."""
    prompts: int = 8
    """Prompts that are sampled."""
    gpu_memory: float | None = None
    """In GiB. Estimate for such GPUs, and not for the device at hand."""
    memory_only: bool = False


def run_checks(recipe: Recipe[Any], config: Config, options: Options) -> Iterator[tuple[str, Finding]]:
    """Each finding with its stage's name. The recipe may write to `output.dir`, so that should be a scratch folder."""
    config = with_adapter_rates(config, ask_hub=True)
    device, stages = local_device(), config.by_stage()
    shapes = {name: measure_stage(settings, recipe.footprint(settings)) for name, settings in stages.items()}
    target = _target(config, device, options)
    itemsize = compute_dtype(config.model.dtype, device).itemsize
    needed = max(
        itemsize * (s.weights + s.frozen_weights + s.reward_weights)
        - s.saved_bytes(itemsize)
        + 4 * s.trained * (itemsize < 4)
        for s in shapes.values()
    )
    loads = needed <= 0.9 * memory_bytes(device)
    if options.memory_only or not loads:
        for name, settings in stages.items():
            yield name, check_memory(settings, shapes[name], target)
        if not options.memory_only:
            yield (
                name,
                Finding("warning", "model", "it is too large to load here, so nothing else was checked.", _ALONE),
            )
        return

    recipe.prepare(config, device)
    setup = Setup(recipe, _alone(config, options), World(device))
    for name, settings in stages.items():
        stage = setup.enter(name, _alone(settings, options))
        try:
            for finding in _StageCheck(setup, stage, settings, options).run(shapes[name], target):
                yield name, finding
        except RunError as error:
            yield name, Finding("fault", "step", "the run would stop.", str(error))
        except torch.OutOfMemoryError:
            yield name, Finding("warning", "step", "one device is too small to try the rest of a step.", _ALONE)


def check_folder(config: Config) -> Iterator[Finding]:
    """Reads `output.dir`, to see whether training would be let in."""
    config = with_adapter_rates(config, ask_hub=True)
    try:
        RunFolder(Path(config.output.dir)).admit(config)
    except UserError as error:
        yield Finding("fault", "folder", "training would refuse it.", str(error))


def _target(config: Config, device: torch.device, options: Options) -> Device:
    """Several ranks on a machine without GPUs are most likely a job for a cluster."""
    if options.gpu_memory:
        return Device(int(options.gpu_memory * GIB))
    if device.type == "cpu" and config.parallel.processes * config.parallel.nodes > 1:
        return Device()
    return Device(memory_bytes(device), device.type, compute_dtype("auto", device).itemsize)


def _alone(config: Config, options: Options) -> Config:
    """The settings for one process and one small update."""
    changes: dict[str, dict[str, Any]] = {
        "train": {"prompts_per_step": options.prompts, "minibatches": 1},
        "parallel": {"processes": 1, "nodes": 1, "sharding": "none", "shard_size": None, "offload": []},
        "vllm": {"tensor_parallel": 1},
    }
    return config.model_copy(update={key: getattr(config, key).model_copy(update=new) for key, new in changes.items()})


def _of(source: str | None, findings: Iterator[Finding]) -> list[Finding]:
    return [finding if source is None else replace(finding, text=f"{source}: {finding.text}") for finding in findings]


class _StageCheck:
    def __init__(self, setup: Setup, stage: Stage[Any], real: Config, options: Options) -> None:
        self._setup, self._stage, self._real, self._options = setup, stage, real, options
        self._longest = 0

    def run(self, shape: Shape, target: Device) -> Iterator[Finding]:
        stage, real = self._stage, self._real
        shape = replace(shape, fast=stage.policy.network.fast)
        task, held_out = self._setup.training_task(stage), self._setup.task(stage, "eval")
        yield rows.check_stop_tokens(stage)
        try:
            self._setup.screen(stage, task, held_out)
        except UserError as error:
            yield Finding("fault", "prompts", "training would refuse the rows.", str(error))
            yield check_memory(real, shape, target)
            return
        yield from rows.check_overlap(task, held_out)
        if isinstance(task, Mixture):
            yield rows.check_shares(task, real.train)
        with self._setup.trainer(stage, task) as trainer:
            named, findings = {entry.column for entry in real.training_rewards()}, list[Finding]()
            for name, part in parts_of(task).items():
                rewards = [own for r in trainer.parts.rewards if r.name in named and (own := r.of_source(name))]
                findings += _of(name, self._check_training_rows(part, rewards))
            yield from findings
            for name, part in parts_of(held_out).items() if held_out else ():
                yield from _of(name, self._check_held_out_rows(part, real.by_source("eval")[name]))
            yield check_memory(real, shape, target, self._longest)
            if trainer.samples or all(finding.level != "fault" for finding in findings):
                ranks = real.parallel.processes * real.parallel.nodes
                yield from try_step(trainer, real.train, ranks)

    def _check_training_rows(self, task: Task, rewards: list[Reward]) -> Iterator[Finding]:
        prompts = self._make_prompts(task, Progress(training=True, steps=1))
        self._longest = max(self._longest, *(len(prompt.tokens) for prompt in prompts.values()))
        yield rows.check_lengths(self._stage, list(prompts.values()), len(task))
        targets = list(rows.check_targets(self._stage, task, prompts)) if self._real.imitates("train") else []
        yield rows.show_prompt(self._stage, task, *next(iter(prompts.items())))
        yield from targets
        yield from check_answers(self._stage, rewards, task, prompts, "training")

    def _check_held_out_rows(self, task: Task, config: Config) -> Iterator[Finding]:
        prompts = self._make_prompts(task, Progress())
        with ExitStack() as stack:
            rewards = self._stage.rewards([config.eval.reward] if config.eval.reward else config.rewards[:1])
            for reward in rewards:
                stack.callback(reward.close)
            yield from check_answers(self._stage, rewards, task, prompts, "evaluation")

    def _make_prompts(self, task: Task, progress: Progress) -> dict[int, Prompt]:
        """Without their pixels, which text rewards never see and which would fill the memory."""
        prompts = {}
        for index in rows.spread(len(task), self._options.rows):
            prompts[index] = copy.copy(task.prompt(index, progress))
            prompts[index].inputs = {}
        return prompts
