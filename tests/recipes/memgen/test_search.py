"""The search tool, over BM25 and over a server that the test starts on loopback."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from covey import UserError
from covey.recipes.memgen import search
from covey.recipes.memgen.config import SearchConfig
from tests import tiny

FOUND = {"result": [[{"document": {"id": "1", "contents": '"Quail"\nA small bird.\nIt runs.'}, "score": 0.9}]]}


@pytest.fixture
def server(monkeypatch):
    """Plays its `script`: a status, a body, or None to keep the client waiting."""
    monkeypatch.setattr(search, "_FIRST_PAUSE", 0.01)
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.server.requests.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            if (step := self.server.script.pop(0)) is None:
                over.wait()
                return
            with suppress(OSError):
                self.send_response(step if isinstance(step, int) else 200)
                self.end_headers()
                self.wfile.write(json.dumps(step).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests = []
        running.tool = search.Search(SearchConfig(url=f"http://127.0.0.1:{running.server_port}/retrieve", timeout=1))
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        over.set()
        running.shutdown()


def test_the_client_speaks_search_r1_and_retries_after_an_error_and_a_time_out(server):
    server.script = [503, None, FOUND]
    assert server.tool("<search>\nquail\nignored</search>") == 'Doc 1(Title: "Quail") A small bird.\nIt runs.\n'
    assert server.requests == [("/retrieve", {"queries": ["quail"], "topk": 3, "return_scores": True})] * 3


@pytest.mark.parametrize("script", [[500, 500, 500], [404], [{"other": 1}]])
def test_a_failed_search_finds_nothing_and_stops_a_run_from_starting(server, script):
    server.script = script * 2
    reply = server.tool("<search>quail</search>")
    assert (reply.observation, len(server.requests)) == (search.NOT_FOUND, len(script))
    with pytest.raises(UserError, match=r"search\.url: the search at .* failed"):
        server.tool.check()


def test_bm25_needs_no_server(tmp_path):
    rows = [
        {"title": "Oak", "text": "A tree where a quail may rest."},
        {"contents": "Quail\nThe quail is a bird."},
        {"title": "Flint", "text": "A stone."},
    ]
    tool = search.Search(SearchConfig(passages=str(tiny.write_jsonl(tmp_path / "passages.jsonl", rows))))

    assert tool("<search>Which bird is a quail?</search>") == (
        "Doc 1(Title: Quail) The quail is a bird.\nDoc 2(Title: Oak) A tree where a quail may rest.\n"
    )
    assert tool("<search>zebra</search>") == tool("<search>the</search>") == search.NOT_FOUND
    assert tool("I wonder.") == tool("<search> </search>") == search.REMINDER
    assert tool("<think>So.</think><answer>a bird</answer>") is None
