"""Prompts with room for their memory, and responses to imitate with room for theirs."""

from covey.data.rows import where
from covey.data.table import Table
from covey.data.tasks import ChatTask, Progress
from covey.errors import UserError
from covey.recipes.memgen.config import MemgenConfig
from covey.recipes.memgen.policy import MemgenPolicy
from covey.rollouts import Prompt, Rollout
from covey.sampling.row import Row
from covey.sampling.turns import Turns


class MemoryTask(ChatTask):
    """SFT imitates a row's `target`, or else its answer. A list of targets alternates turns and observations."""

    def __init__(self, table: Table, policy: MemgenPolicy, config: MemgenConfig) -> None:
        super().__init__(table, policy, config.data)
        self._memory = policy.memory
        self._turns = next((each for each in policy.interventions if isinstance(each, Turns)), None)

    def prompt(self, index: int, progress: Progress) -> Prompt:
        return self._memory.extend(super().prompt(index, progress))

    def target(self, prompt: Prompt) -> Rollout:
        target = prompt.row.get("target")
        texts = target if isinstance(target, list) else [super().target(prompt).text if target is None else target]
        context = self.policy.network.context_length
        room = None if context is None else context - len(prompt.tokens)
        row, starts = Row(prompt, prompt.seed + int(prompt.id), limit=0, room=room), []
        for number, text in enumerate(texts):
            if number % 2 == 0:
                starts.append(len(row.rollout.tokens))
                self._memory.dictate(row, self.response(str(text)).tokens)
            elif self._turns:
                self._turns.observe(row, str(text))
            else:
                raise UserError("turns.tool: the rows are conversations with a tool, but none is set. Name it.")
        row.finish()
        row.enforce_limits()
        if row.rollout.stop == "length":
            raise UserError(
                f"{where(self.table, int(prompt.id))}: with its memories, the response does not fit in the model's "
                f"context of {context:,} tokens. Shorten or remove the row."
            )
        if self._turns:
            self._turns.limit_scoring(row.rollout, starts, row.rng)
        return row.rollout
