"""Episodes with the one function of text that `turns.tool` names."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import compress

from covey.chat import Chat
from covey.chat.results import Results
from covey.config.data import DataConfig
from covey.config.turns import TurnsConfig
from covey.episodes.calling import Caller
from covey.episodes.taking import Play, TurnTaking
from covey.episodes.text_tool import Reply, TextTool, ask
from covey.errors import UserError
from covey.masking import mask, mask_for_model
from covey.rollouts import Observation
from covey.sampling.row import Row


class Turns(TurnTaking):
    """Gives the function each turn's text, and forces its observation."""

    def __init__(
        self, tool: TextTool, config: TurnsConfig, data: DataConfig, chat: Chat, stop_ids: Collection[int]
    ) -> None:
        super().__init__(config, chat, stop_ids)
        self._tool, self._variables = tool, data.template_kwargs
        self._results: Results | None = None
        """For a template that shows a tool's message only after a call, as Gemma's and gpt-oss's do."""
        self._before: list[int] = []
        self._after: list[int] = []
        if config.role != "inline" and data.chat_template and chat.source:
            self._learn_separators()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        with Caller(self.config.timeout, self.slots) as self._caller, super().sampling():
            yield

    def answer(self, row: Row, play: Play) -> Future[Reply] | None:
        if len(play.starts) == self.config.max_turns:
            return None
        chosen = compress(row.rollout.tokens[play.starts[-1] :], row.rollout.sampled[play.starts[-1] :])
        text = self.chat.tokenizer.decode([token for token in chosen if token not in self.stop_ids])
        return ask(self._tool, self._caller, text, row.prompt.row)

    def receive(self, row: Row, play: Play, answer: Reply) -> None:
        if answer.observation is None:
            if play.stopped:
                row.finish()
            return
        # Token ids cannot be masked afterwards, and a model that has read a key may repeat it.
        self.observe(row, mask_for_model(answer.observation), mask(answer.failure), not play.stopped, answer.seconds)
        self.open_turn(row, play)

    def observe(
        self, row: Row, observation: str, failure: str | None = None, interrupts: bool = False, seconds: float = 0.0
    ) -> None:
        """Closes the model's turn, appends the observation, and opens the next turn."""
        last, seen = row.rollout.tokens[-1], self.cut(observation)
        text, (opening, closing) = self.chat.tokenizer.decode(seen), self.config.template.split("{}")
        if results := self._results:
            name = getattr(self._tool, "__name__", type(self._tool).__name__).strip("<>")
            shown = results.text([name], [opening + text + closing], self._variables)
            tokens = [*results.closing(last), *results.encode(shown)]
        else:
            before = self._before[self._before[:1] == [last] :]
            tokens = [*before, *self.encode(opening), *seen, *self.encode(closing), *self._after]
        self.append(row, [Observation(0, text, failure, interrupts, seconds=seconds)], tokens)

    def _learn_separators(self) -> None:
        """They come from a stand-in conversation, so a template that rewrites history never sees the real one."""
        try:
            self._before, self._after = map(self.encode, self.chat.separators(self.config.role, self._variables))
        except UserError as error:
            with suppress(UserError):
                if self.config.role == "tool":
                    self._results = Results(self.chat, self.stop_ids)
                    self.ending = self._results.ending
                    return
            raise UserError(
                f"turns.role: {str(error).partition('. ')[0].rstrip('.')}. Choose another, or inline."
            ) from None
