"""Writes an experiment's data: `train`, `tune` and `test`, which share no item, and `warm` where SFT has its own."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import covey
from covey.kit import building, word_problems, write_rows
from covey.recipes.maxact.bank import Bank, write_bank
from covey.recipes.maxact.sentences import sentences
from covey.recipes.memgen import with_target
from covey.recipes.vision_r1.counting import write_counting

from .experiment import Experiment, Settings, digest
from .habits import Row, guess_or_count, guess_or_sum, long_or_short
from .scenes import write_scenes

_FOLDS = {"tune": 0, "test": 1, "train": 2}
"""Each split has its own third of the arithmetic. The demos were tuned on the first."""


def prepare_data(experiment: Experiment, root: Path) -> Path:
    """The data's folder, which is written whole or not at all."""
    kind, sizes = experiment.data.kind, {str(split): size for split, size in experiment.data.sizes.items()}
    reader = experiment.common if kind == "directions" else None
    folder = root / f"{kind}-{digest(sizes, reader)}"
    if not folder.exists():
        root.mkdir(parents=True, exist_ok=True)
        with building(folder) as draft:
            if reader is None:
                _WRITERS[kind](draft, sizes)
            else:
                _write_directions(draft, sizes, reader)
    return folder


def split_path(folder: Path, split: str) -> Path:
    """A bank is a folder, and every other split a file."""
    return folder / split if (folder / split).is_dir() else folder / f"{split}.jsonl"


def _problems(split: str, count: int) -> list[Row]:
    return word_problems(train=0, held_out=count, fold=_FOLDS[split])[1]


def _write_problems(folder: Path, sizes: Mapping[str, int]) -> None:
    for split in _FOLDS:
        rows = _problems(split, sizes[split])
        write_rows(folder / f"{split}.jsonl", [with_target(row) for row in rows] if split == "train" else rows)


def _write_habits(taught: Callable[[Row, int], Row], folder: Path, sizes: Mapping[str, int]) -> None:
    rows = _problems("train", sizes["warm"] + sizes["train"])
    write_rows(folder / "warm.jsonl", [taught(row, at) for at, row in enumerate(rows[: sizes["warm"]])])
    write_rows(folder / "train.jsonl", rows[sizes["warm"] :])
    for split in ("tune", "test"):
        write_rows(folder / f"{split}.jsonl", _problems(split, sizes[split]))


def _write_dots(folder: Path, sizes: Mapping[str, int]) -> None:
    # Under the name `warm`, the demo's writer would give answers that ignore the pictures.
    write_counting(folder, {"counted" if split == "warm" else split: size for split, size in sizes.items()})
    rows = map(json.loads, (folder / "counted.jsonl").read_bytes().splitlines())
    write_rows(folder / "warm.jsonl", [guess_or_count(row, at) for at, row in enumerate(rows)])


def _write_directions(folder: Path, sizes: Mapping[str, int], settings: Settings) -> None:
    """A run of no steps builds the bank. Its held-out directions are dealt alternately to `tune` and `test`."""
    with TemporaryDirectory() as scratch:
        bank = {"activations": sizes["train"], "held_out": sizes["tune"] + sizes["test"]}
        corpus = [{"text": text} for text in sentences(2 * sizes["train"])]
        own = {"stages.rl": None, "train.steps": 0, "eval.limit": 1, "maxact.bank": bank}
        built = covey.train("maxact", settings, own, data=corpus, output=f"{scratch}/run").folder / "bank"

        records = len((built / "records.jsonl").read_bytes().splitlines())
        width = (built / "vecs.f32").stat().st_size // (4 * records)
        trained, held_out = Bank(built, width), Bank(built / "held_out", width)
        # The split leaves out the directions that resemble a held-out one.
        with np.load(built / "split.npz") as split:
            write_bank(folder / "train", (trained[int(number)] for number in split["sft"]))
        (folder / "train" / "calibration.json").write_bytes((built / "calibration.json").read_bytes())
        distinct = held_out.census().distinct(np.arange(len(held_out)))
        for first, name in enumerate(("tune", "test")):
            write_bank(folder / name, (held_out[int(number)] for number in distinct[first::2]))


_WRITERS: dict[str, Callable[[Path, Mapping[str, int]], None]] = {
    "problems": _write_problems,
    "guesses": partial(_write_habits, guess_or_sum),
    "traces": partial(_write_habits, long_or_short),
    "dots": _write_dots,
    "rolling": write_scenes,
}
