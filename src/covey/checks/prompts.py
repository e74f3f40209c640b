"""Checks on the rows and their prompts, which need no sampling."""

import json
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from covey.checks.findings import Finding, by_share
from covey.data.chat import end_of_turn
from covey.data.columns import media_columns
from covey.data.rows import Record, where
from covey.data.tasks import ChatTask, Task
from covey.data.values import media_of, text_of
from covey.errors import UserError
from covey.rollouts import Prompt
from covey.training.stage import Stage


def spread(rows: int, most: int) -> list[int]:
    """At most `most` indices, evenly over the rows."""
    count = min(rows, most)
    return [number * rows // count for number in range(count)]


def place_of(task: Task, index: int) -> str:
    return where(task.table if isinstance(task, ChatTask) else [], index)


def check_lengths(stage: Stage[Any], prompts: Sequence[Prompt], rows: int) -> Finding:
    lengths = [len(prompt.tokens) for prompt in prompts]
    text = f"median {median(lengths):,.0f} tokens, longest {max(lengths):,}, in {len(prompts):,} of {rows:,} rows."
    context, usual = stage.policy.network.context_length, stage.config.rollout.max_new_tokens
    if context is None or stage.config.train.method == "sft":
        return Finding("ok", "prompts", text)
    if not (tight := sum(len(p.tokens) + (p.max_new_tokens or usual) > context for p in prompts)):
        return Finding("ok", "prompts", text)
    mend = f"Lower rollout.max_new_tokens to {context - max(lengths):,}"
    if usual < context:
        mend += f", or set data.max_prompt_tokens={context - usual} data.overlong=drop"
    text += f" For {tight:,}, the model's context of {context:,} ends before rollout.max_new_tokens does."
    return Finding("warning", "prompts", text, f"{mend}.")


def check_targets(task: Task, prompts: dict[int, Prompt]) -> Finding:
    """SFT stops at the first row that it cannot imitate, so one is a fault."""
    lengths, problems = [], []
    for prompt in prompts.values():
        try:
            lengths.append(len(task.target(prompt).tokens))
        except UserError as error:
            problems.append(str(error))
    if problems:
        return Finding("fault", "answers", f"{len(problems):,} of {len(prompts):,} cannot be imitated.", problems[0])
    return Finding("ok", "answers", f"median {median(lengths):,.0f} tokens to imitate, longest {max(lengths):,}.")


def check_overlap(task: Task, held_out: Task | None) -> Iterator[Finding]:
    """Compares all rows by their words and pictures, whatever the letter case and spacing."""
    if held_out is None:
        yield Finding("warning", "overlap", "there are no held-out rows to measure the run on.", "Set data.eval.")
    if not (isinstance(task, ChatTask) and isinstance(held_out, ChatTask)):
        return
    trained = set(_fingerprints(task))
    seen = [index for index, mark in enumerate(_fingerprints(held_out)) if mark in trained]
    if not seen:
        yield Finding("ok", "overlap", f"none of {len(held_out):,} held-out prompts is among the training rows.")
        return
    yield Finding(
        by_share(len(seen), len(held_out)),
        "overlap",
        f"{len(seen):,} of {len(held_out):,} held-out prompts are also training rows, which inflates the score. "
        f"The first: {place_of(held_out, seen[0])}.",
        "Remove them from data.train, or give data.eval another split.",
    )


def _fingerprints(task: ChatTask) -> Iterator[int]:
    media = sorted(media_columns(list(task.table[0]), task.config))
    return (_fingerprint(row, media) for row in task.table)


def _fingerprint(row: Record, media: list[str]) -> int:
    prompt = row.get("prompt")
    asked = [turn for turn in prompt if turn.get("role") != "system"] if isinstance(prompt, list) else prompt
    pictures = [*media_of(prompt), *(row[column] for column in media if row.get(column) is not None)]
    return hash((*text_of(asked).casefold().split(), repr(pictures)))


def check_stop_tokens(stage: Stage[Any]) -> Finding:
    tokenizer, stop_ids = stage.policy.tokenizer, stage.policy.stop_ids
    closing = end_of_turn(tokenizer, stage.config.data)
    if closing is not None and closing not in stop_ids:
        token = tokenizer.decode([closing])
        return Finding(
            "fault",
            "stop tokens",
            f"the chat template ends a turn with {token}, but the sampler does not stop there.",
            f"Set model.stop_tokens: {json.dumps([*stage.config.model.stop_tokens, token], ensure_ascii=False)}",
        )
    if not stop_ids:
        return Finding(
            "fault", "stop tokens", "the model declares none, so no response ends.", "Set model.stop_tokens."
        )
    return Finding("ok", "stop tokens", ", ".join(tokenizer.decode([token]) for token in stop_ids))
