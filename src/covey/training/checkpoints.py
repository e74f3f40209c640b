"""Checkpoints: safetensors and JSON, so that loading one runs no code, on any number of ranks."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from covey.errors import UserError
from covey.training import storage
from covey.training.world import World

FORMAT_VERSION = 1
_NAME = re.compile(r"stage(\d+)-step(\d+)")


@dataclass(frozen=True)
class Checkpoint:
    """`state.json`, and a safetensors file from each rank that holds rows of the tensors."""

    folder: Path

    @property
    def state(self) -> dict[str, Any]:
        try:
            state: dict[str, Any] = json.loads((self.folder / "state.json").read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise self._damaged(f"state.json: {error}") from None
        if state.get("version") != FORMAT_VERSION:
            raise UserError(f"{self.folder} has format {state.get('version')}; this covey reads 1. Upgrade covey.")
        return state

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """Reads into `tensors` in place. A shard takes its own rows from whichever files hold them."""
        with ExitStack() as stack:
            pieces: dict[str, list[tuple[int, Any]]] = {}
            for path in sorted(self.folder.glob("*.safetensors")):
                try:
                    file = stack.enter_context(safe_open(path, "pt"))
                except (OSError, SafetensorError) as error:
                    raise self._damaged(f"{path.name}: {error}") from None
                for name, first in json.loads(file.metadata()["first_rows"]).items():
                    pieces.setdefault(name, []).append((first, file.get_slice(name)))
            for name, tensor in tensors.items():
                shapes = [piece.get_shape() for _, piece in pieces.get(name, [])]
                wanted = list(tensor.shape) or [1]
                if not shapes or [sum(shape[0] for shape in shapes), *shapes[0][1:]] != wanted:
                    raise self._damaged(f"it lacks {name} of shape {wanted}")
                local, start = _local_rows(tensor)
                for first, piece in pieces[name]:
                    low, high = max(start, first), min(start + len(local), first + piece.get_shape()[0])
                    if low < high:
                        local[low - start : high - start] = piece[low - first : high - first]

    def _damaged(self, cause: str) -> UserError:
        return UserError(f"{self.folder} cannot be loaded ({cause}). Move it away to use the checkpoint before it.")


def find_checkpoints(run: Path) -> list[Checkpoint]:
    """Oldest first."""
    named = [(match, path) for path in (run / "checkpoints").glob("*") if (match := _NAME.fullmatch(path.name))]
    return [Checkpoint(path) for _, path in sorted(named, key=lambda item: tuple(map(int, item[0].groups())))]


def save_checkpoint(run: Path, world: World, tensors: Mapping[str, Tensor], state: dict[str, Any]) -> Checkpoint:
    folder = run / "checkpoints" / f"stage{state['stage']}-step{state['step']:06d}"
    draft = storage.draft(folder)

    def write_rows() -> None:
        own = {name: _local_rows(tensor) for name, tensor in tensors.items() if _is_writer(tensor, world)}
        with storage.explaining_write(folder):
            draft.mkdir(parents=True, exist_ok=True)
            if own:
                path = draft / f"rank{world.rank}.safetensors"
                first_rows = json.dumps({name: first for name, (_, first) in own.items()})
                save_file(
                    {name: rows.contiguous() for name, (rows, _) in own.items()}, path, {"first_rows": first_rows}
                )
                storage.flush(path)

    def finish() -> None:
        with storage.explaining_write(folder):
            (draft / "state.json").write_text(json.dumps({"version": FORMAT_VERSION, **state}, indent=1))
            storage.commit(folder)

    world.on_main(lambda: shutil.rmtree(draft, ignore_errors=True))
    world.on_all(write_rows)
    world.on_main(finish)
    return Checkpoint(folder)


def prune(run: Path, keep: int | None) -> None:
    """Keeps the newest `keep`, and the best-scoring of the stage that is furthest on."""
    checkpoints = find_checkpoints(run)
    if keep is None or len(checkpoints) <= keep:
        return
    best = best_checkpoint(run, checkpoints[-1].state["stage"])
    for checkpoint in checkpoints[:-keep]:
        if checkpoint != best:
            storage.discard(checkpoint.folder)


def best_checkpoint(run: Path, stage: int) -> Checkpoint | None:
    states = {checkpoint: checkpoint.state for checkpoint in find_checkpoints(run)}
    scores = {
        c: state["score"] for c, state in states.items() if state["stage"] == stage and state["score"] is not None
    }
    return max(scores, key=scores.__getitem__, default=None)


def _local_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """The rows that this rank holds, as a view with at least one dimension, and the number of the first."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return (tensor if tensor.dim() else tensor.view(1)), 0
    mesh = tensor.device_mesh
    [axis] = [axis for axis, placement in enumerate(tensor.placements) if isinstance(placement, Shard)]
    return tensor.to_local(), -(-len(tensor) // mesh.size(axis)) * mesh.get_local_rank(axis)


def _is_writer(tensor: Tensor, world: World) -> bool:
    """Of the ranks that hold the same rows, the first writes them."""
    if not isinstance(tensor, DTensor):
        return world.is_main
    copies = [axis for axis, placement in enumerate(tensor.placements) if not isinstance(placement, Shard)]
    return all(tensor.device_mesh.get_local_rank(axis) == 0 for axis in copies)
