"""Cuts a text where its positions change hands: sampled, forced, spliced or edited."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from covey.rollouts import LATENT, Edit, Insertion

Piece = dict[str, Any]
"""`text`, and any of `forced` (its kind), `splice` (its kind) with `length`, `edits` (layers) and `restart`."""


def cut_pieces(
    tokenizer: Any,
    tokens: Sequence[int],
    splices: Sequence[Insertion] = (),
    edits: Sequence[Edit] = (),
    forced: Sequence[Insertion] = (),
    restarts: Sequence[int] = (),
) -> list[Piece]:
    spans = [(span.at, span.length) for span in (*splices, *forced)] + [(edit.at, 1) for edit in edits]
    cuts = {0, len(tokens), *restarts, *(at + extra for at, length in spans for extra in (0, length))}
    pieces = []
    for start, end in pairwise(sorted(cut for cut in cuts if 0 <= cut <= len(tokens))):
        piece: Piece = {"text": ""}
        if splice := _covering(splices, start):
            piece |= {"splice": splice.kind, "length": end - start}
        else:
            piece["text"] = _decode(tokenizer, tokens, start, end)
        if insertion := _covering(forced, start):
            piece["forced"] = insertion.kind
        if layers := sorted({edit.layer for edit in edits if edit.at == start}):
            piece["edits"] = layers
        if start in restarts:
            piece["restart"] = True
        pieces.append(piece)
    return pieces


def _covering(spans: Sequence[Insertion], position: int) -> Insertion | None:
    return next((span for span in spans if span.at <= position < span.at + span.length), None)


def _decode(tokenizer: Any, tokens: Sequence[int], start: int, end: int) -> str:
    """Decodes after the token before, since SentencePiece drops the space that a text begins with."""
    own = [token for token in tokens[start:end] if token != LATENT]
    if before := next(([tokens[at]] for at in reversed(range(start)) if tokens[at] != LATENT), None):
        lead, whole = tokenizer.decode(before), tokenizer.decode(before + own)
        if whole.startswith(lead):
            return str(whole[len(lead) :])
    return str(tokenizer.decode(own))
