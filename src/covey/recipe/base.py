"""A recipe: its own typed config, and the methods that assemble a run's parts from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, final

from covey.config.model import ModelConfig
from covey.config.schema import C, Config
from covey.episodes.agents import find_agent
from covey.episodes.text_tool import find_tool
from covey.episodes.toolbox import Toolbox
from covey.errors import UserError
from covey.recipe.importer import Importer
from covey.rewards.registry import find_function, refuse_stored_key
from covey.rollouts import close_episodes

if TYPE_CHECKING:
    import torch

    from covey.data.table import Table
    from covey.policy.base import Policy
    from covey.rollouts import Group, Prompt
    from covey.tasks.base import Task
    from covey.training.parts import Parts
    from covey.training.stage import Stage


@dataclass(frozen=True)
class Footprint:
    """How a recipe's weights differ from those of one trained model."""

    trains_model: bool = True
    """False if `model.name` stays frozen."""
    companions: tuple[ModelConfig, ...] = ()
    """Further models that the policy holds and trains."""
    frozen: tuple[ModelConfig, ...] = ()
    """Further models that only score rollouts in training, such as a teacher. A saved policy does not need them."""
    reference_bytes: int | None = None
    """For each trained weight, if the recipe keeps a reference of its own. Unset: the core's, which only KL needs."""


class Recipe(Generic[C]):
    """As it stands, plain GRPO. A subclass overrides what its method does differently.

    Methods import PyTorch when called, so that a config is checked without waiting for it.
    """

    config_type: ClassVar[type[Config]] = Config
    presets: ClassVar[Path | None] = None
    """A folder of YAML files. `default.yaml` always applies, and `NAME.yaml` as `recipe/NAME`."""
    needs_native_sampler: ClassVar[str | None] = None
    """What the recipe does that vLLM cannot, as a clause such as "splices embeddings"."""
    remembers: ClassVar[tuple[str, ...]] = ()
    """Its own settings that a saved model keeps, by dotted key. None may name a file, an address or code to run."""
    remembers_models: ClassVar[tuple[str, ...]] = ()
    """Likewise, those that name a model. Only a hub name is read back."""
    request_fields: ClassVar[tuple[str, ...]] = ()
    """What a request to `covey serve` may add to its row. Anyone may send these, so none may name a file or a URL."""

    def policy(self, config: C, device: torch.device) -> Policy:
        """The starting policy, with the recipe's interventions."""
        from covey.policy.base import Policy

        return Policy.from_config(config.model, device)

    @final
    def build(self, config: C, device: torch.device) -> Policy:
        """`policy`, with what the core adds for every recipe."""
        if config.turns.agent:
            from covey.episodes.agent_turns import AgentTurns

            agent, policy = find_agent(config.turns), self.policy(config, device)
            return policy.intervene(AgentTurns(agent, config, policy))
        if config.turns.typed:
            from covey.episodes.tool_turns import ToolTurns

            toolbox, policy = Toolbox(config.turns), self.policy(config, device)
            return policy.intervene(ToolTurns(toolbox, config, policy))
        tool, policy = self.tool(config), self.policy(config, device)
        if tool is None:
            return policy
        from covey.episodes.turns import Turns

        return policy.intervene(Turns(tool, config.turns, config.data, policy.chat, policy.stop_ids))

    def tool(self, config: C) -> Callable[..., Any] | None:
        """The function that answers the model's turns, or None if an episode is one turn. It must be cheap to get."""
        return find_tool(config.turns)

    def task(self, config: C, policy: Policy, split: Literal["train", "eval"]) -> Task | None:
        """The prompts of one split, or None if there are none. It is called for each source of a mixture."""
        from covey.data.table import blank_rows, read_table

        played = bool(config.turns.host) and not config.imitates(split)
        if (source := config.data.source(split)) is None:
            unprompted = played and split == "train"
            return self.ask(config, policy, blank_rows(config.train.prompts_per_step)) if unprompted else None
        table = read_table(source, config.data, split, sft=config.imitates(split), environment=played)
        return self.ask(config, policy, table)

    def ask(self, config: C, policy: Policy, table: Table) -> Task:
        """The task that puts these rows to the model, in training, evaluation and `covey generate`."""
        from covey.tasks.chat import ChatTask

        return ChatTask(table, policy, config.data)

    def text_rewards(self, config: C) -> dict[str, Callable[..., Any]]:
        """Functions, in TRL's signature, that `rewards` may name beside the built-in ones."""
        return {}

    def assemble(self, stage: Stage[C]) -> Parts:
        """A stage's rewards, objective, reference and hooks."""
        from covey.training.parts import Parts

        return Parts.from_config(stage)

    def evaluate(self, stage: Stage[C], task: Task) -> dict[str, Any]:
        """A row of `evals.jsonl`, with at least `score` and `n`. Every rank calls it."""
        from covey.evaluation.scores import evaluate

        return evaluate(stage, task)

    def check(self, config: C) -> None:
        """Refuses, before any model loads, settings with which a stage cannot train."""
        if config.data.train is None:
            if not config.turns.host or config.imitates("train"):
                raise UserError("data.train: no data was given. Set it to a file, a folder or a hub id.")
            if config.train.steps is None:
                raise UserError("train.steps: without data.train there are no epochs. Give the steps.")
        config.check_trainable()
        scoring = [entry for own in config.data.mixture("eval").values() for entry in own.rewards or ()]
        for entry in [*config.rewards, *filter(None, [config.eval.reward]), *scoring]:
            find_function(entry, self.text_rewards(config))
            refuse_stored_key(entry, config)
        self.tool(config)
        Toolbox(config.turns)
        if config.turns.agent:
            find_agent(config.turns)

    def check_installed(self, config: C) -> None:
        """Refuses, before any model loads for training or evaluation, if a package or model is missing or unfit."""

    def footprint(self, config: C) -> Footprint:
        """For `covey check`, which estimates memory without loading anything."""
        return Footprint()

    def prepare(self, config: C, device: torch.device) -> None:
        """Builds files that the run needs. One rank calls it, at every start, before the policy is made."""

    def importer(self) -> Importer:
        """What `covey import` asks whether a launch file is this method's, and to read it."""
        return Importer()

    def write_demo_data(self, config: C, folder: Path) -> None:
        """Writes the data that the `demo` preset names under `${COVEY_RUN}/data`."""
        raise UserError(f"The recipe {config.recipe} has no demo.")

    def load(self, config: C, folder: Path, device: torch.device) -> Policy:
        """The policy that `Policy.save` wrote to `folder`."""
        if any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
            config = config.model_copy(update={"model": config.model.model_copy(update={"name": str(folder)})})
        policy = self.build(config, device)
        policy.restore(folder)
        return policy

    def generate(self, config: C, policy: Policy, prompts: Sequence[Any]) -> list[Group]:
        """Samples for `covey generate`. Each of `prompts` is a string, a message list or a whole row."""
        from covey.tasks.base import Progress
        from covey.tasks.chat import as_rows

        task = self.ask(config, policy, as_rows(prompts))
        made = [task.prompt(index, Progress()) for index in range(len(task))]
        groups = policy.sample(made, config.rollout, config.train.seed)
        close_episodes(groups)
        return groups

    def request(self, config: C, policy: Policy, row: dict[str, Any]) -> Prompt:
        """The prompt for a request to `covey serve`. `row` has `prompt`, and any of `request_fields`."""
        from covey.tasks.base import Progress

        return self.ask(config, policy, [row]).prompt(0, Progress())

    def show(self, group: Group) -> list[Any]:
        """What `covey generate` prints for each rollout: plain text, or anything that Rich renders."""
        return [rollout.text for rollout in group.rollouts]
