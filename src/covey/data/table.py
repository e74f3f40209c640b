"""Reads rows from files or the hub, and gives each its `prompt` and `answer`."""

import logging
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from covey.config.data import DataConfig
from covey.data.columns import find_answers, find_prompts, fold, media_columns, value_at
from covey.data.limits import MAX_PROMPT_CHARACTERS
from covey.data.rows import Record, Rows, Without
from covey.data.sources import open_source
from covey.data.values import as_answer, as_prompt, is_blank, media_of, text_of
from covey.errors import UserError

log = logging.getLogger(__name__)

Table = Sequence[dict[str, Any]]
"""Rows with `prompt` and `answer`, and the source's other columns."""

_SAMPLE_ROWS = 64


def read_rows(source: str) -> Rows:
    """The source's rows under their own column names."""
    return open_source(source)


def read_table(source: str, config: DataConfig) -> Rows:
    """Checks every row, so that a broken one stops the run before its first step. Blank rows are left out."""
    keys = [key for key in (config.prompt_key, config.answer_key) if key]
    table = _Examples(source, open_source(source, keys, held_out=source == config.eval != config.train), config)
    blank = _survey(source, table, media_columns(table.columns, config))
    if len(blank) == len(table):
        raise UserError(f"{source} has only blank rows.")
    return Without(table, blank) if blank else table


class _Examples(Rows):
    def __init__(self, source: str, rows: Rows, config: DataConfig) -> None:
        self.raw = rows
        sample = rows[:: -(-len(rows) // _SAMPLE_ROWS)]
        self.prompts = find_prompts(source, sample, config.prompt_key)
        self.answers = find_answers(source, sample, config.answer_key)
        self.needed = list(dict.fromkeys(column[0] for column in (self.prompts, self.answers) if column))
        self.columns = list(dict.fromkeys([*rows.columns, "prompt", "answer"]))
        # As in TRL, an assistant's turn at the end of a `prompt` is the start of the response, for the model to go on.
        self._ends_with_response = fold(self.prompts[-1]) != "prompt" or self.answers == self.prompts

    def __len__(self) -> int:
        return len(self.raw)

    def row(self, index: int) -> Record:
        return self._complete(self.raw.row(index))

    def where(self, index: int) -> str:
        return self.raw.where(index)

    def scan(self, columns: Sequence[str]) -> Iterator[Record]:
        wanted = [column for column in self.raw.columns if column in columns or column in self.needed]
        return map(self._complete, self.raw.scan(wanted))

    def pair(self, row: Record) -> tuple[Any, Any]:
        """A raw row's prompt and answer."""
        prompt = as_prompt(value_at(row, self.prompts))
        answer = as_answer(value_at(row, self.answers)) if self.answers else None
        if self._ends_with_response and isinstance(prompt, list) and prompt[-1].get("role") == "assistant":
            return as_prompt(prompt[:-1]), answer if self.answers else as_answer(prompt[-1:])
        return prompt, answer

    def _complete(self, row: Record) -> Record:
        row["prompt"], row["answer"] = self.pair(row)
        return row


def _survey(source: str, table: _Examples, media: list[str]) -> list[int]:
    """Refuses the first broken row, warns of doubtful ones, and returns those that are blank."""
    blank: list[int] = []
    unanswered, hashes = array("q"), array("q")
    for index, row in enumerate(table.raw.scan(table.needed)):
        try:
            prompt, answer = table.pair(row)
            _check_text(prompt, answer)
        except UserError as error:
            if not all(map(is_blank, table.raw.row(index).values())):
                raise UserError(f"{table.where(index)}: {error}") from None
            blank.append(index)
            hashes.append(index)
            continue
        if answer is None:
            unanswered.append(index)
        hashes.append(hash(repr((prompt, answer))))

    count = len(table) - len(blank)
    if unanswered and not table.answers and len(unanswered) == count:
        columns = ", ".join(table.raw.columns)
        log.warning(
            "%s has no answer column. If a reward needs one, set data.answer_key to one of: %s.", source, columns
        )
    elif unanswered:
        log.warning("No answer in %s. The first: %s.", _share(unanswered, count), table.where(unanswered[0]))
    if repeats := _repeats(table, hashes, media):
        log.warning("An earlier row is repeated in %s. The first: %s.", _share(repeats, count), table.where(repeats[0]))
    return blank


def _check_text(prompt: Any, answer: Any) -> None:
    text = text_of(prompt)
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise UserError(f"a prompt may hold at most {MAX_PROMPT_CHARACTERS:,} characters. Shorten or remove it.")
    if is_blank(text) and not media_of(prompt):
        raise UserError("the prompt is empty. Fill it or remove the row.")
    try:
        f"{text}{answer}".encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise UserError(f"{half} is half of a character, which no tokenizer takes. Remove it.") from None


def _repeats(table: _Examples, hashes: "array[int]", media: list[str]) -> Sequence[int]:
    """The rows whose prompt, answer and pictures an earlier row has. Pictures are read only where the rest agrees."""
    import numpy as np

    keys = np.frombuffer(hashes, np.int64)
    if media:
        _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        for index in np.flatnonzero(sizes[group] > 1).tolist():
            row = table.raw.row(index)
            keys[index] = hash((hashes[index], repr([row[column] for column in media])))
    order = np.argsort(keys, kind="stable")
    return array("q", np.sort(order[1:][np.diff(keys[order]) == 0]).tobytes())


def _share(rows: Sequence[int], count: int) -> str:
    return f"{len(rows):,} of {count:,} rows"
