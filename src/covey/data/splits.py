"""Chooses the split of a data set, and the files of a folder that make it up."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from covey.config.data import FORMATS, Location, suffix_of
from covey.errors import UserError

_HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")
_METADATA = {"dataset_info.json", "dataset_infos.json"}


def choose_split(location: Location, splits: Sequence[str], held_out: bool) -> str:
    """The split that is named; else `train`, or for evaluation the first held-out one; else the only one."""
    wanted = [location.split] if location.split else [*(_HELD_OUT if held_out else ["train"])]
    if not location.split and len(splits) == 1:
        wanted += splits
    if chosen := next((split for split in wanted if split in splits), None):
        return chosen
    problem = f"has no split {location.split!r}" if location.split else "has several splits"
    choices = ", ".join(f"@{split}" for split in sorted(splits))
    raise UserError(f"{location.name} {problem}. " + (f"End it with one of: {choices}." if splits else "Leave it out."))


def find_files(location: Location, held_out: bool) -> list[Path]:
    """A folder's data files, in order of name. Training and test files are never read as one."""
    root = Path(location.name, location.subset or "")
    files = _data_files(root)
    if not files:
        raise UserError(f"{root} holds no data files. Their names must end in one of: {', '.join(FORMATS)}.")
    labels = {path: _split_of(path.relative_to(root), location.split) for path in files}
    splits = sorted({label for label in labels.values() if label})
    if location.split or splits:
        split = choose_split(location, splits, held_out)
        if not location.split and len(splits) == 1 and (others := [path for path in files if not labels[path]]):
            raise UserError(
                f"{root} holds a {split} split and other files, such as {others[0].name}. "
                f"End it with @{split}, or give one file."
            )
        files = [path for path in files if labels[path] == split]
        subsets = sorted({path.relative_to(root).parts[0] for path in files if path.parent != root})
        if len(subsets) > 1:
            raise UserError(f"{root} has several subsets. Give the folder of one: {', '.join(subsets)}.")
    if len(kinds := sorted({suffix_of(path) for path in files})) > 1:
        raise UserError(f"{root} holds {' and '.join(kinds)} files. Give one file, or a folder with one kind.")
    return files


def _data_files(root: Path) -> list[Path]:
    files = []
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        files += [Path(folder, name) for name in names if not name.startswith((".", "_")) and name not in _METADATA]
    return sorted(path for path in files if suffix_of(path) in FORMATS)


def _split_of(path: Path, named: str | None) -> str | None:
    """The split that a word of the file's name gives, or else of its folders', as in `data/test-00001.parquet`."""
    for part in reversed(path.parts):
        for split in filter(None, [named, "train", *_HELD_OUT]):
            if re.search(rf"(?<![a-z]){re.escape(split.lower())}(ing)?(?![a-z])", part.lower()):
                return split
    return None
