"""Plain GRPO: the core as it is, and a demo on word problems."""

from pathlib import Path

from covey import Config, Recipe
from covey.kit import word_problems, write_rows


class Grpo(Recipe[Config]):
    presets = Path(__file__).parent

    def write_demo_data(self, config: Config, folder: Path) -> None:
        # Each split has its own third of the arithmetic. The preset was tuned on the remaining one, fold 0.
        for name, count, fold in (("train", 1000, 2), ("eval", 200, 1)):
            write_rows(folder / f"{name}.jsonl", word_problems(train=0, held_out=count, fold=fold)[1])


RECIPE = Grpo
