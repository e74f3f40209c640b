"""Settings under `budget`, and the lengths that follow from them."""

import random
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from covey import Config, Section, UserError
from covey.kit import EvalConfig, Source, check_source

_VOCABULARY = ("control_tokens", "interval", "interval_up_to")


class BudgetSection(Section):
    tokens: PositiveInt | None = None
    """One budget in place of the curriculum and the sweep. Unset, `covey generate` takes the curriculum's last."""
    curriculum: list[PositiveInt] = Field(default=[6000, 4000, 3500, 3000, 2500, 2000], min_length=1)
    """The budget of each phase of RL."""
    mixed: list[PositiveInt] = [2000, 4000, 6000]
    """After the curriculum, each batch draws one of these. Empty: the last phase goes on."""
    phase_steps: PositiveInt | None = None
    """Steps in a phase. Unset: one epoch."""
    control_tokens: bool = True
    """False states the budget in the prompt, and counts nothing down."""
    interval: PositiveInt | None = None
    """Count down every this many tokens, instead of in eighths of the budget."""
    interval_up_to: PositiveInt = 10_000
    """The largest budget for which `interval` has control tokens."""
    note: str | None = None
    """Follows the problem, with `{budget}` and `{controls}` filled in. `default` is covey's own wording.

    Unset: the model's own, or that of the SFT rows, or else the default.
    """
    slack_divisor: PositiveInt = 50
    """The budget enforced is B′ = B + ⌊B / slack_divisor⌋."""
    reserve: NonNegativeInt = 200
    """Training leaves this much of `rollout.max_new_tokens` unused, but never more than half."""
    lenient_from: NonNegativeInt = 1500
    """From this B′ up, the length score is gentler on short responses than on long ones."""
    cut: NonNegativeInt | None = None
    """Grade and train on only the first B′ − cut tokens. Unset: on all that was sampled."""
    answer_tokens: NonNegativeInt = 50
    """Outside training, a response that reaches B′ is made to answer in this many more tokens. Zero just ends it."""
    traces: Source | None = None
    """SFT: the reasoning traces, in any form that `data.train` takes. Unset: `data.train` itself."""
    trace_key: str | None = None
    """SFT: the column of reasoning traces. Found by its usual names if unset."""
    round_to: PositiveInt = 50
    """SFT: a trace's budget is the smallest multiple of this that holds it."""
    control_weight: NonNegativeFloat = 1.0
    """SFT: the weight of the cross-entropy on control tokens."""

    @model_validator(mode="after")
    def _check_note(self) -> Self:
        if self.note is not None and self.note != "default" and "{budget}" not in self.note:
            raise ValueError("note must contain {budget}, or the model is never told its budget")
        return self

    def check_files(self) -> None:
        if self.traces is not None:
            check_source(self.traces, "budget.traces")

    def at(self, step: int, epoch: int, seed: int) -> int:
        """The budget of a training batch, whose prompts all share `seed`."""
        phase = step // self.phase_steps if self.phase_steps else epoch
        if self.tokens or phase < len(self.curriculum) or not self.mixed:
            return self.tokens or self.curriculum[min(phase, len(self.curriculum) - 1)]
        return random.Random(seed).choice(self.mixed)

    def enforced(self, budget: int) -> int:
        """B′."""
        return budget + budget // self.slack_divisor

    def training_cap(self, budget: int, max_new_tokens: int) -> int:
        """A quarter past B′, which is where the length score reaches zero."""
        enforced = self.enforced(budget)
        return min(enforced + enforced // 4, max_new_tokens - min(self.reserve, max_new_tokens // 2))

    def kept(self, budget: int) -> int | None:
        return None if self.cut is None else self.enforced(budget) - self.cut

    def require_usable(self, budget: int, where: str) -> None:
        if self.control_tokens and self.interval and budget > self.interval_up_to:
            raise UserError(
                f"{where}: a budget of {budget:,} has no control tokens. "
                f"Lower it, or train with a budget.interval_up_to above {self.interval_up_to:,}."
            )


class SweepConfig(EvalConfig):
    budgets: list[PositiveInt] = Field(default=[2000, 4000, 6000], min_length=1)
    """Every held-out problem is answered at each of these."""
    score: Literal["accuracy", "following", "accuracy_within"] = "accuracy"
    """The measure whose mean over the budgets is reported as `score`."""


class BudgetConfig(Config):
    budget: BudgetSection = BudgetSection()
    eval: SweepConfig = SweepConfig()

    @property
    def sweep(self) -> list[int]:
        return [self.budget.tokens] if self.budget.tokens else sorted(set(self.eval.budgets))

    @property
    def training_budgets(self) -> list[int]:
        budget = self.budget
        return [budget.tokens] if budget.tokens else sorted({*budget.curriculum, *budget.mixed})

    def by_stage(self) -> dict[str, Self]:
        stages = super().by_stage()
        for name, stage in stages.items():
            if changed := [key for key in _VOCABULARY if getattr(stage.budget, key) != getattr(self.budget, key)]:
                raise UserError(
                    f"stages.{name}.budget.{changed[0]}: this decides the model's tokens. Set it at the top level."
                )
        return stages

    def by_source(self, split: str) -> dict[str | None, Self]:
        """SFT on `budget.traces` does not read `data.train`."""
        return {None: self} if self.budget.traces and self.imitates(split) else super().by_source(split)

    def check_trainable(self) -> None:
        super().check_trainable()
        self.budget.require_usable(self.sweep[-1], "budget.tokens" if self.budget.tokens else "eval.budgets")
        if self.train.method == "sft":
            return
        smallest, largest = self.training_budgets[0], self.training_budgets[-1]
        self.budget.require_usable(
            largest, "budget.curriculum" if largest in self.budget.curriculum else "budget.mixed"
        )
        if (kept := self.budget.kept(smallest)) is not None and kept < 1:
            raise UserError(f"budget.cut: this leaves nothing of a budget of {smallest}. Lower it, or set it to null.")
