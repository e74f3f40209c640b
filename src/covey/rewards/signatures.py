"""What a reward function is given, in TRL's signature, verl's or EasyR1's."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from covey.chat.replies import read_text
from covey.data.values import appended
from covey.errors import UserError
from covey.rewards.calling import Call
from covey.rollouts import Messages, Prompt, Rollout

_LOGGERS = ("log_extra", "log_metric")
_NOT_COLUMNS = ("prompt", "completion", "answer_messages", "completion_turns")
_ANSWER_ALIASES = ("answer", "solution", "ground_truth")

_Form = Callable[[Prompt, Sequence[Rollout]], dict[str, Any]]


class Signature:
    """A function gets the arguments that it names, and with `**kwargs` all that its own trainer would pass."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise UserError(f"rewards: {name} is not a function. Give one that takes `completions`.") from None
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._name = name
        self.names = [p.name for p in named]
        self._required = [p.name for p in named if p.default is p.empty]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._bound = set(function.keywords) if isinstance(function, partial) else set()
        other = next((form for key, form in _FORMS.items() if key in self.names), _declared(function, self._required))
        self._form, self.is_single = (_trl, False) if "completions" in self.names or not other else other
        self.is_trl = self._form is _trl
        self.takes_environments = self.is_trl and self._takes("environments")

    def call(
        self,
        prompt: Prompt,
        rollouts: Sequence[Rollout],
        given: Mapping[str, Any],
        on_request: Mapping[str, Any],
        seed: int | None,
    ) -> Call:
        """`given` is passed as it is. `on_request` holds further columns for a function that names them."""
        usual = self._form(prompt, rollouts)
        # Functions call the gold answer by the name that it had in their author's data.
        columns = dict.fromkeys(_ANSWER_ALIASES, prompt.row.get("answer")) | dict(on_request) | prompt.row
        spare = {key: value if self.is_single else [value] * len(rollouts) for key, value in columns.items()}
        arguments = {key: value for key, value in spare.items() if key in self.names and key != "prompt"}
        if "completion_turns" in self.names:
            turns = [rollout.turns or [read_text(rollout.text, rollout.stop == "length")] for rollout in rollouts]
            arguments["completion_turns"] = turns[0] if self.is_single else turns
        arguments = {key: value for key, value in (arguments | usual).items() if key not in self._bound}
        arguments = {key: value for key, value in (arguments | dict(given)).items() if self._takes(key)}
        loggers = tuple(name for name in _LOGGERS if self.is_trl and self._takes(name))
        if missing := [name for name in self._required if name not in arguments and name not in loggers]:
            raise UserError(
                f"rewards: {self._name} needs '{missing[0]}', which is neither a column of the data nor among its "
                f"options. It can be given: {', '.join(usual)}."
            )
        arguments = {key: value for key, value in arguments.items() if key not in loggers}
        return Call(arguments, None if self.is_single else len(rollouts), loggers, seed)

    def _takes(self, name: str) -> bool:
        return self.takes_any or name in self.names


def _trl(prompt: Prompt, rollouts: Sequence[Rollout]) -> dict[str, Any]:
    chat = not isinstance(prompt.content, str)
    columns = {key: [value] * len(rollouts) for key, value in prompt.row.items() if key not in _NOT_COLUMNS}
    if any(rollout.episode for rollout in rollouts):
        columns["environments"] = [rollout.episode and rollout.episode.environment for rollout in rollouts]
    return columns | {
        "prompts": [copy.deepcopy(appended(prompt.content, rollout.preface)) for rollout in rollouts],
        "completions": [_messages(rollout) if chat else rollout.text for rollout in rollouts],
        "completion_ids": [rollout.completion for rollout in rollouts],
    }


def _messages(rollout: Rollout) -> Messages:
    """With typed tools, each turn is a message, in the form that TRL gives it."""
    if not any(turn.calls for turn in rollout.turns):
        return [{"role": "assistant", "content": rollout.text}]
    messages: Messages = []
    for turn in (turn for turn in rollout.turns if turn.role in ("assistant", "tool")):
        functions = [{"name": call.name, "arguments": copy.deepcopy(call.arguments)} for call in turn.calls]
        calls = [{"type": "function", "function": function} for function in functions]
        further = {"name": turn.name, "reasoning_content": turn.reasoning, "tool_calls": calls}
        messages.append({"role": turn.role, "content": turn.content} | {k: v for k, v in further.items() if v})
    return messages


def _verl(prompt: Prompt, rollouts: Sequence[Rollout]) -> dict[str, Any]:
    row, model = prompt.row, prompt.row.get("reward_model")
    stored = model if isinstance(model, Mapping) else {}
    return {
        "data_source": row.get("data_source"),
        "solution_str": rollouts[0].text,
        "ground_truth": stored.get("ground_truth", row.get("answer")),
        "extra_info": row.get("extra_info") or {},
    }


def _easyr1(prompt: Prompt, rollouts: Sequence[Rollout]) -> dict[str, Any]:
    text, length = rollouts[0].text, len(rollouts[0].completion)
    return {"reward_input": {"response": text, "response_length": length, "ground_truth": prompt.row.get("answer")}}


def _declared(function: Callable[..., Any], required: list[str]) -> tuple[_Form, bool] | None:
    """EasyR1 passes its input by position, so the parameter has any name. The file's `REWARD_TYPE` tells its form."""
    kind = getattr(function, "__globals__", {}).get("REWARD_TYPE")
    if kind not in ("sequential", "batch") or not required:
        return None
    form, is_single = _FORMS["reward_input" if kind == "sequential" else "reward_inputs"]
    return (lambda *given: dict(zip(required, form(*given).values(), strict=False))), is_single


def _predicted(name: str) -> _Form:
    """EasyR1's earlier signatures."""
    return lambda prompt, rollouts: {name: rollouts[0].text, "ground_truth": prompt.row.get("answer")}


def _batched(form: _Form) -> _Form:
    """Both trainers name the lists of a batch by the plurals of their single arguments."""

    def arguments(prompt: Prompt, rollouts: Sequence[Rollout]) -> dict[str, Any]:
        each = [form(prompt, [rollout]) for rollout in rollouts]
        return {f"{name}s": [own[name] for own in each] for name in each[0]}

    return arguments


_SINGLE: dict[str, _Form] = {"solution_str": _verl, "reward_input": _easyr1}
_SINGLE |= {name: _predicted(name) for name in ("predict", "predict_str")}
_FORMS: dict[str, tuple[_Form, bool]] = {
    **{name: (form, True) for name, form in _SINGLE.items()},
    **{f"{name}s": (_batched(form), False) for name, form in _SINGLE.items()},
}
"""By the parameter that tells a signature: its arguments, and whether it scores one completion at a time."""
