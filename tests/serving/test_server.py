"""`covey serve`, through the real `openai` client."""

import base64
import http.client
import io
import json
import os
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from PIL import Image

import covey
from covey.background import in_thread
from covey.rollouts import Prompt, Rollout
from covey.serving import app
from covey.serving.batching import Batcher
from tests import chatting, tiny, tiny_vision
from tests.serving.hosting import HELLO, Gate, ask, hosted, until

IDS = {"return_token_ids": True}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": {}}}}}


@pytest.fixture(scope="module")
def client(tiny_model):
    with hosted(tiny_model) as client:
        yield client


def send(client, body=b"", path="/v1/chat/completions", method="POST", **headers):
    """A connection on which a request has been sent."""
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=20)
    connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body), headers)
    return connection


def status(client, *arguments, **named):
    with send(client, *arguments, **named).getresponse() as response:
        assert response.status == 200 or json.load(response)["error"]["message"]
        return response.status


def shown(url):
    return [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}]}
    ]


def data_url(picture):
    picture.save(stream := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"


@torch.no_grad()
def test_ids_and_log_probabilities_are_those_of_the_stock_model(client, tiny_model):
    assert [model.id for model in client.models.list()] == [tiny_model.name] == [client.models.retrieve("a/b").id]
    reply = ask(client, n=11, temperature=0.7, max_completion_tokens=9, logprobs=True, top_logprobs=3, extra=IDS)

    model, tokenizer = tiny.make_model(), tiny.make_tokenizer()
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert reply.prompt_token_ids == prompt and len({tuple(choice.token_ids) for choice in reply.choices}) == 11
    assert reply.usage.total_tokens == len(prompt) + sum(len(choice.token_ids) for choice in reply.choices)
    for index, choice in enumerate(reply.choices):
        ids, entries = choice.token_ids, choice.logprobs.content
        expected = tiny.stock_logprobs(model, Prompt("", prompt), Rollout.given(ids), 0.7)
        best = (model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / 0.7).log_softmax(-1).topk(3)
        torch.testing.assert_close(torch.tensor([entry.logprob for entry in entries]), expected)
        torch.testing.assert_close(torch.tensor([[t.logprob for t in e.top_logprobs] for e in entries]), best.values)
        spelt = b"".join(bytes(entry.bytes) for entry, token in zip(entries, ids, strict=True) if token > tiny.STOP)
        assert choice.message.content == tokenizer.decode(ids, skip_special_tokens=True)
        assert choice.message.content == spelt.decode(errors="replace")
        assert (choice.index, choice.finish_reason) == (index, "stop" if ids[-1] in (0, 2) else "length")


def test_a_stream_adds_up_to_the_reply_with_the_same_seed(client):
    fields = {"n": 2, "seed": 5, "max_tokens": 60, "logprobs": True, "extra": IDS}
    whole = ask(client, **fields)
    *chunks, last = ask(client, stream=True, stream_options={"include_usage": True}, **fields)

    assert last.usage == whole.usage and chunks[0].prompt_token_ids == whole.prompt_token_ids
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [token for part in own[1:] for token in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    unseeded = {"seed": None, "max_tokens": 20, "extra": IDS | {"min_tokens": 20}}
    assert ask(client, **unseeded).choices != ask(client, **unseeded).choices


def test_a_stop_string_ends_the_reply_and_is_left_out(client):
    fields = {"seed": 1, "max_tokens": 80, "extra": {"min_tokens": 80}}
    text = ask(client, **fields).choices[0].message.content
    stop = next(text[at : at + 2] for at in range(10, 70) if text[at : at + 2].isascii())

    reply = ask(client, stop=stop, **fields)

    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (text.partition(stop)[0], "stop")
    assert reply.usage.completion_tokens < 80


def test_reasoning_and_calls_are_set_apart_and_can_be_sent_back(tmp_path):
    call = ["<tool_call>", '\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n', "</tool_call>"]
    model = chatting.save_scripted(tmp_path, ["<think>", "Hm.", "</think>", "\n\nI will look.\n", *call], "qwen3")
    with hosted(model) as client:
        [choice] = ask(client, tools=[WEATHER]).choices
        with client.chat.completions.stream(model="any", messages=HELLO, tools=[WEATHER]) as stream:
            [streamed] = stream.get_final_completion().choices
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Snow."}
        again = ask(client, [*HELLO, choice.message, result], tools=[WEATHER], extra=IDS)
        [without] = ask(client, tools=[WEATHER], tool_choice="none").choices

    for each in (choice, streamed):
        [made] = each.message.tool_calls
        assert (each.message.reasoning_content, each.message.content) == ("Hm.", "I will look.")
        assert (made.function.name, json.loads(made.function.arguments)) == ("weather", {"city": "Tromsø"})
        assert each.finish_reason == "tool_calls"
    context = client.batcher._policy.tokenizer.decode(again.prompt_token_ids)
    assert "".join(call) in context and "<tool_response>\nSnow.\n" in context
    assert without.message.content == "I will look.\n" + "".join(call) and not without.message.tool_calls


def test_32_requests_at_once_share_their_decoding_steps(tiny_model):
    def one(number):
        question = [{"role": "user", "content": f"Count to {number}."}]
        reply = ask(client, question, seed=number, top_p=1 - number % 2 / 10, max_tokens=20, extra={"min_tokens": 20})
        return reply.choices[0].message.content

    with hosted(tiny_model, gate=(gate := Gate(at=5))) as client, ThreadPoolExecutor(32) as pool:
        first = pool.submit(one, 0)
        assert gate.reached.wait(20)
        others = [pool.submit(one, number) for number in range(1, 32)]
        until(lambda: len(client.batcher._queue) == 31)
        gate.opened.set()
        together, steps = [future.result() for future in (first, *others)], gate.steps
        in_turn = list(map(one, range(32)))

    assert together == in_turn
    assert steps <= 5 + 21 + 1 and gate.steps - steps == 32 * 21


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_and_a_dropped_client_frees_its_rows(tiny_model, stream):
    long = {"messages": HELLO, "n": 2, "min_tokens": 1500, "stream": stream}
    with hosted(tiny_model, "rollout.max_rows=2", most=2, gate=(gate := Gate(at=3))) as client:
        connections = [send(client, long)]
        assert gate.reached.wait(20)
        connections.append(send(client, long))
        until(lambda: client.batcher._queue)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            ask(client)
        jobs = [client.batcher._queue[0][0], next(iter(client.batcher._rows.values())).job]
        for connection in connections:
            connection.close()
        until(lambda: all(job.dropped for job in jobs))
        gate.opened.set()
        assert ask(client, max_tokens=1).usage.completion_tokens == 1

    assert sorted(row.length for row in gate.rows) == [1, 2, 2] and all(row.done for row in gate.rows)


def test_a_client_that_waits_long_is_kept_alive(tiny_model, monkeypatch):
    monkeypatch.setattr(app, "KEEP_ALIVE_SECONDS", 0.02)
    with hosted(tiny_model, gate=(gate := Gate(at=1))) as client:
        response = send(client, {"messages": HELLO, "max_tokens": 1}).getresponse()
        assert response.read(3) == b"   "
        gate.opened.set()
        assert json.load(response)["usage"]["completion_tokens"] == 1


def test_a_failure_of_the_sampler_fails_its_requests_and_not_the_server(tiny_model):
    class Once(Gate):
        def steer(self, rows):
            super().steer(rows)
            if self.steps == 2:
                raise torch.OutOfMemoryError

    with hosted(tiny_model, gate=Once()) as client:
        with pytest.raises(openai.InternalServerError, match="OutOfMemoryError"):
            ask(client, max_tokens=5)
        assert ask(client, max_tokens=1).choices


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "."}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, "3,019 tokens"),
        ({"messages": [{"role": "user", "content": "x" * 10**6}]}, "1,000,000 characters"),
        ({"messages": shown(data_url(Image.new("RGB", (8, 8))))}, "reads text alone"),
        ({"n": 1000}, "n: "),
        ({"temperature": -1}, "temperature"),
        ({"presence_penalty": 1}, "not supported"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"extra": {"budget": 100}}, "no field called .?'budget"),
        ({"extra": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}}, "not a variable"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(client, fields, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        ask(client, **fields)


def test_malformed_and_oversized_requests_get_errors_in_openais_form(client):
    assert [status(client, b"{"), status(client, b"[" * 10**5), status(client, path="/v1/completions")] == [
        400,
        400,
        404,
    ]
    assert status(client, **{"Content-Length": str(app.MOST_BYTES + 1)}) == 413


def test_without_a_key_only_local_programs_are_answered(client):
    def models(**headers):
        return status(client, path="/v1/models", method="GET", **headers)

    assert [models(), models(Host="localhost:8000"), models(Host="[::1]")] == [200] * 3
    assert [models(Host="page.test"), models(Host="127.0.0.1.page.test"), models(Origin="null")] == [403] * 3
    assert models(**{"Sec-Fetch-Site": "cross-site"}) == status(client, {"messages": HELLO}, Origin="null") == 403


def test_with_a_key_only_its_holder_is_answered(tiny_model, caplog):
    with caplog.at_level("DEBUG", "uvicorn"), hosted(tiny_model, key="open sesame") as client:
        assert ask(client, max_tokens=1).choices
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="open sesam").models.list()
        assert status(client, {"messages": HELLO}) == status(client, Authorization="Bearer ø") == 401
    assert "sesam" not in caplog.text


def test_pictures_come_as_data_and_nothing_is_fetched_or_opened(tmp_path, monkeypatch):
    folder = tiny_vision.model_folder("qwen2_vl")
    tiny_vision.picture(0).save(file := tmp_path / "picture.png")
    fields = {"temperature": 0, "max_tokens": 4, "logprobs": True}
    with hosted(folder) as client, socket.create_server(("127.0.0.1", 0)) as elsewhere:
        replies = [ask(client, shown(data_url(tiny_vision.picture(seed))), **fields).choices[0] for seed in (0, 1)]
        for url in (f"http://127.0.0.1:{elsewhere.getsockname()[1]}/a.png", str(file), file.as_uri(), "data:;base64,"):
            with pytest.raises(openai.BadRequestError, match="Picture 1"):
                ask(client, shown(url))
        assert not select.select([elsewhere], [], [], 0)[0]
        named = ask(client, extra={"chat_template_kwargs": {"path": str(file)}}, **fields)
        assert named.usage.prompt_tokens == ask(client, **fields).usage.prompt_tokens
        monkeypatch.setattr("covey.serving.protocol.MOST_PIXELS", 1000)
        assert status(client, {"messages": shown(data_url(tiny_vision.picture(0)))}) == 413

    settings = ["recipe=vision-r1", "vision_r1.instruction=null", "rollout.temperature=0", "rollout.max_new_tokens=4"]
    [group] = covey.generate(folder, [{"prompt": "?", "image": str(file)}], "model.dtype=float32", *settings)
    logprobs = [[entry.logprob for entry in reply.logprobs.content] for reply in replies]
    assert logprobs[0] == pytest.approx(group.rollouts[0].logprobs, abs=1e-5) and logprobs[0] != logprobs[1]


def test_another_address_needs_a_key_and_a_taken_port_is_named(cli, monkeypatch):
    monkeypatch.delenv("COVEY_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, error = cli("serve", "unread", "--port", taken.getsockname()[1])
    assert code == 2 and "--port" in error

    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It must refuse before it binds."))
    code, _, error = cli("serve", "unread", "--host", "0.0.0.0")
    assert code == 2 and "COVEY_API_KEY" in error


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_command_cleanly(cli, tiny_model, monkeypatch, number):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    asking, run, advance = [], Batcher.run, Batcher.advance

    def post():
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
        connection.request("POST", "/v1/chat/completions", json.dumps({"messages": HELLO, "min_tokens": 1000}))
        return connection.getresponse().status

    monkeypatch.setattr(Batcher, "run", lambda self: (asking.append(in_thread(post)), run(self)))
    monkeypatch.setattr(Batcher, "advance", lambda self, rows: (os.kill(os.getpid(), number), advance(self, rows))[1])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        code, _, error = cli("serve", tiny_model, "--port", port)
    finally:
        signal.signal(signal.SIGINT, before)

    assert code == 0 and f"http://127.0.0.1:{port}/v1" in error and "Traceback" not in error
    assert asking[0].result(20) == 503
