"""Typed tools."""

import asyncio
import gc
import socket
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest

import covey
from covey.config.data import DataConfig
from covey.config.layers import expand
from covey.config.turns import TurnsConfig
from covey.episodes.toolbox import Toolbox
from covey.episodes.turns import Turns
from covey.masking import mask
from covey.rollouts import ToolCall
from tests import chatting, tiny
from tests.episodes import games
from tests.episodes.scripting import play, scripted

SERVER = str(tiny.ROOT / "tests/episodes/server.py")
END = "<|im_end|>"


def results(rollout):
    return [turn.content for turn in rollout.turns if turn.role == "tool"]


def test_a_template_without_tools_gets_the_plain_format():
    turns = [f'Sure.\n<call>add(a=2)</call>\n<call>shout(text="a")</call>{END}', f"Three.{END}"]
    [group], policy = play("smollm2", turns, tools=games.TOOLS)
    [rollout] = group.rollouts

    assert '{"name": "add", "description": "Adds two numbers."' in policy.tokenizer.decode(group.prompt.tokens)
    between = f"\n<|im_start|>user\n<result>3</result>\n<result>A</result>{END}\n<|im_start|>assistant\n"
    assert policy.tokenizer.decode(rollout.tokens) == between.join(turns)
    assert [(turn.role, turn.content, turn.name) for turn in rollout.turns] == [
        ("assistant", "Sure.", ""),
        ("tool", "3", "add"),
        ("tool", "A", "shout"),
        ("assistant", "Three.", ""),
    ]
    assert rollout.turns[0].calls == (ToolCall("add", {"a": 2}), ToolCall("shout", {"text": "a"}))


def test_a_bad_call_is_an_observation_and_arguments_get_their_types():
    calls = ['add(a="2", b="3")', 'add(a="two")', "add(b=1)", "add(a=1, c=1)", "fly()", "add(a=", "add(a=1)"]
    [group], _ = play("smollm2", ["".join(f"<call>{call}</call>" for call in calls) + END, END], tools=games.TOOLS)
    [rollout] = group.rollouts

    expected = ["5.0", "valid integer", "needs the argument 'a'", "no argument 'c'", "fly not found", "cannot be read"]
    assert all(part in result for part, result in zip(expected, results(rollout), strict=True))
    assert [bool(call.problem) for call in rollout.turns[0].calls] == [False, *[True] * 5]


def test_the_calls_of_a_turn_that_was_cut_off_do_not_run():
    [group], _ = play("smollm2", ["<call>add(a=1)</call> and so on"], limit=25, tools=games.TOOLS)
    assert (group.rollouts[0].stop, group.rollouts[0].observations) == ("length", [])


def test_a_result_is_masked_and_cut_and_a_partials_arguments_are_not_shown(monkeypatch):
    def fetch(page: int, key: str) -> str:
        """Gets a page.

        Args:
            page: Its number.
        """
        return f"{key} " + "x" * 100

    monkeypatch.setenv("COVEY_MASKED", "KEY")
    monkeypatch.setenv("KEY", "s3cret-value")
    tools, turns = [partial(fetch, key="s3cret-value")], [f"<call>fetch(page=1)</call>{END}", END]
    [group], policy = play("smollm2", turns, tools=tools, max_observation_tokens=12)

    assert results(group.rollouts[0]) == ["${KEY} xx..."]
    assert '"key"' not in policy.tokenizer.decode(group.prompt.tokens)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_slow_calls_overlap_across_the_batch(kind):
    """Under default settings all 64 episodes are inside a call at once, so three calls cost the time of three."""
    barrier, loop_barrier = threading.Barrier(64), asyncio.Barrier(64)

    def meet() -> str:
        """Waits for the others."""
        return f"met {barrier.wait(20) >= 0}"

    async def join() -> str:
        """Waits for the others."""
        return f"met {await asyncio.wait_for(loop_barrier.wait(), 20) >= 0}"

    tool = meet if kind == "sync" else join
    turns = [f"<call>{tool.__name__}()</call>{END}"] * 3
    groups, _ = play("smollm2", turns, [{"prompt": str(n)} for n in range(8)], 8, tools=[tool], max_turns=3)
    assert [results(rollout) for group in groups for rollout in group.rollouts] == [["met True"] * 3] * 64


def test_an_async_call_that_hangs_is_cancelled():
    cancelled = threading.Event()

    async def hang() -> None:
        """Never returns."""
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    [group], _ = play("smollm2", [f"<call>hang()</call>{END}", END], tools=[hang], timeout=0.2)
    assert "no reply within 0.2 seconds" in results(group.rollouts[0])[0] and cancelled.wait(5)


@pytest.mark.parametrize(
    ("template", "ending", "between"),
    [
        ("gemma4", "<|tool_response>", 'response:upper{value:<|"|>HI<|"|>}<tool_response|>'),
        (
            "gptoss",
            "<|call|>",
            '<|start|>functions.upper to=assistant<|channel|>commentary<|message|>"HI"<|end|><|start|>assistant',
        ),
    ],
)
def test_a_text_tool_can_answer_in_the_tool_role_of_gemma_and_gpt_oss(template, ending, between):
    def upper(text):
        return text[:2].upper()

    policy = scripted(template, ["hi" + ending, "ok<EOS>"])
    config = TurnsConfig(role="tool", max_turns=2)
    policy.intervene(Turns(upper, config, DataConfig(), policy.chat, policy.stop_ids))
    [group] = policy.sample([chatting.prompt_for(policy, "Go.")], tiny.settings(group_size=1))
    assert policy.tokenizer.decode(group.rollouts[0].tokens) == f"hi{ending}{between}ok<EOS>"


def test_an_mcp_server_serves_a_training_step_and_ends_with_the_run(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_MASKED", "")
    monkeypatch.setenv("SECRET", "s3cret-value")
    model = chatting.save_scripted(tmp_path / "model", ['<tool_call>{"name":"add","arguments":{"a":2,"b":3}}'], "qwen3")
    server = {"command": [sys.executable, SERVER], "env": {"SUMS_KEY": "${SECRET}"}, "only": ["add"]}
    settings = {"model.name": str(model), "train.steps": 1, "turns": {"tools": [server], "max_turns": 2}}
    result = covey.train("grpo", tiny_run, settings)

    [row] = result.metrics
    assert (row["turns"], row["tool_calls"], row["tool_failed"], row["tool_malformed"]) == (2, 2, 0, 0)
    assert row["tool_seconds"] > 0 and row["logprob_gap"] < 1e-4
    assert "5 ${SECRET}" in next((result.folder / "rollouts").glob("*.jsonl")).read_text()
    assert not any(b"s3cret" in path.read_bytes() for path in result.folder.rglob("*") if path.is_file())
    servers = [child for child in psutil.Process().children() if SERVER in child.cmdline()]
    gc.collect()
    deadline = time.monotonic() + 10
    while any(server.is_running() for server in servers):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_an_mcp_server_is_reached_by_its_url():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, SERVER, str(port)]) as server:
        try:
            while server.poll() is None and not psutil.Process(server.pid).net_connections():
                time.sleep(0.05)
            turns = [f'<call>add(a=2, b=3)</call><call>add(a="x")</call>{END}', END]
            [group], _ = play("smollm2", turns, tools=[{"url": f"http://127.0.0.1:{port}/mcp"}])
        finally:
            server.kill()
    good, bad = group.rollouts[0].observations
    assert (good.text, good.failure) == ("5 by URL", None) and "ServerError" in bad.failure


def undocumented(x: int):
    return x


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [undocumented]}, "turns.tools: .*no docstring.* undocumented needs"),
        ({"tools": [games.add, games.add]}, "two tools are called 'add'"),
        ({"tools": [games.Counter]}, "is not a function"),
        ({"tools": [{"command": "no-such-program --now"}]}, "MCP server no-such-program --now gave no tools"),
        ({"environment": dict}, "turns.environment: dict has no method reset"),
        ({"environment": {"count": games.Counter}}, "the column 'environment' is None"),
    ],
)
def test_bad_tools_are_refused_by_name(settings, message):
    with pytest.raises(covey.UserError, match=message):
        Toolbox(TurnsConfig(**settings)).schemas({})


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ({"tools": [{"url": "a", "command": "b"}]}, "turns.tools.* either a command or a url"),
        ({"tools": [{"comand": "b"}]}, "turns.tools.*comand"),
        ({"tools": "absent.py:f"}, "turns.tools: there is no file"),
        ({"tools": [games.add], "tool": str.upper}, "Remove tool"),
    ],
)
def test_bad_settings_are_refused_by_name(tiny_run, turns, message):
    with pytest.raises(covey.UserError, match=message):
        covey.train("grpo", tiny_run, turns=turns)


@pytest.mark.parametrize("typed", [True, False])
def test_the_model_reads_a_variables_ordinary_words_but_no_key(typed, monkeypatch):
    words = {"SUBJECT": "geometry", "CITY": "New York", "ANSWER_KEY": "solution"}
    keys = {"DB_PASSWORD": "swordfish", "JUDGE": "marmalade", "MIXED": "kQzRtwPm", "OTHER": "s3cret-value"}
    text = ", ".join((words | keys).values())
    for name, value in (words | keys | {"COVEY_MASKED": "", "COVEY_MASKED_KEYS": ""}).items():
        monkeypatch.setenv(name, value)
    expand({"notes": [f"${{{name}}}" for name in words | keys], "options": {"api_key": "${JUDGE}"}})

    def fetch() -> str:
        """Gets a page."""
        return text

    if typed:
        [group], policy = play("smollm2", [f"<call>fetch()</call>{END}", END], tools=[fetch])
    else:
        policy = scripted("smollm2", [f"go{END}", END])
        policy.intervene(Turns(lambda turn: text, TurnsConfig(max_turns=2), DataConfig(), policy.chat, policy.stop_ids))
        [group] = policy.sample([chatting.prompt_for(policy, "Go.")], tiny.settings(group_size=1))

    read = policy.tokenizer.decode(group.rollouts[0].tokens)
    assert "geometry, New York, solution, ${DB_PASSWORD}, ${JUDGE}, ${MIXED}, ${OTHER}" in read
    assert mask("geometry") == "${SUBJECT}"
