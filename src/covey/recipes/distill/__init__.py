"""On-policy distillation (Agarwal et al. 2023, arXiv 2306.13649): a teacher scores the tokens of its student."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey import Recipe, UserError
from covey.kit import Footprint, word_problems, write_rows

from .config import DistillConfig

if TYPE_CHECKING:
    from covey import Parts, Stage, Task

    from .teacher import Teacher


class Distill(Recipe[DistillConfig]):
    config_type = DistillConfig
    presets = Path(__file__).parent
    _loaded: Teacher | None = None

    def check(self, config: DistillConfig) -> None:
        super().check(config)
        if config.objective.kl_coef:
            raise UserError("objective.kl_coef: the teacher is this recipe's reference. Set teacher.weight instead.")

    def check_installed(self, config: DistillConfig) -> None:
        """The embeddings may be padded to different sizes, as within the Qwen series."""
        from covey.kit import load_tokenizer

        student, model = load_tokenizer(config.model).get_vocab(), config.teacher_model
        try:
            model.check_files()
            teacher = load_tokenizer(model).get_vocab()
        except UserError as error:
            raise UserError(str(error).replace("model.", "teacher.", 1)) from None
        if odd := sorted({token for token, _ in student.items() ^ teacher.items()}):
            raise UserError(
                f"teacher.name: {model.name} has another vocabulary than the student: {len(odd):,} tokens differ, such "
                f"as {odd[0]!r}. The teacher scores the student's own tokens, so choose one with the same tokenizer."
            )

    def footprint(self, config: DistillConfig) -> Footprint:
        return Footprint(frozen=(config.teacher_model,) if config.teacher.name else ())

    def assemble(self, stage: Stage[DistillConfig]) -> Parts:
        from .teacher import ReverseKl

        parts = super().assemble(stage)
        if stage.config.train.method == "sft":
            return parts
        credit = ReverseKl(stage.config.teacher.weight)
        parts.objective = replace(parts.objective, token_advantage=credit)
        parts.reference = self._teacher(stage).reference(stage)
        parts.hooks.append(credit)
        return parts

    def evaluate(self, stage: Stage[DistillConfig], task: Task) -> dict[str, Any]:
        return super().evaluate(stage, task) | self._teacher(stage).held_out_kl(stage, task)

    def write_demo_data(self, config: DistillConfig, folder: Path) -> None:
        train, held_out = word_problems(train=2000, held_out=100, fold=1)
        write_rows(folder / "train.jsonl", train)
        write_rows(folder / "eval.jsonl", held_out)

    def _teacher(self, stage: Stage[DistillConfig]) -> Teacher:
        """One copy serves training, evaluation and every stage that names it."""
        from .teacher import Teacher

        if self._loaded is None or self._loaded.model != stage.config.teacher_model:
            self._loaded = None  # The last stage's teacher makes room first.
            self._loaded = Teacher(stage)
        return self._loaded


RECIPE = Distill
