"""A server on a free loopback port, and the real client."""

import threading
import time
from contextlib import contextmanager

import openai

import covey
from covey.background import in_thread
from covey.runs.served import open_batcher
from covey.serving.app import make_app
from covey.serving.listening import address_of, listen, running

HELLO = [{"role": "user", "content": "Hello"}]


class Gate(covey.Intervention):
    """Counts decoding steps, and holds the sampler after `at` of them until it is opened."""

    def __init__(self, at=None):
        super().__init__()
        self.at, self.steps, self.rows = at, 0, set()
        self.reached, self.opened = threading.Event(), threading.Event()

    def steer(self, rows):
        self.steps += bool(rows)
        self.rows.update(rows)
        if self.steps == self.at:
            self.reached.set()
            assert self.opened.wait(30)


@contextmanager
def hosted(source, *overrides, key=None, most=64, gate=None):
    batcher = open_batcher(str(source), ["model.dtype=float32", *overrides], key)
    if gate:
        batcher._policy.intervene(gate)
    with listen() as listener, running(make_app({"": batcher}.get, most), listener):
        sampling = in_thread(batcher.run)
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"{address_of(listener)}/v1"
        try:
            with openai.OpenAI(
                base_url=url, api_key=key or "-", max_retries=0, timeout=30, http_client=direct
            ) as client:
                client.batcher = batcher
                yield client
        finally:
            batcher.close()
            if gate:
                gate.opened.set()
            sampling.result(30)


def ask(client, messages=HELLO, extra=None, seed=0, **fields):
    """With a seed, since the server otherwise draws one, and a test would then pass by chance."""
    return client.chat.completions.create(model="any", messages=messages, extra_body=extra, seed=seed, **fields)


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
