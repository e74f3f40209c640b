"""`covey data`."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq

from tests.tiny import write_jsonl


def test_rows_go_to_standard_output_and_warnings_do_not(cli, tmp_path):
    (tmp_path / "a.csv").write_text("Task;Gold;Level\nOne?;007;1\nTwo\x1b[2J\x9b?;;2\n", encoding="utf-8")

    status, out, err = cli("data", tmp_path / "a.csv", "data.prompt_key=task", "data.answer_key=gold")

    assert status == 0
    assert out == '{"prompt": "One?", "answer": "007"}\n{"prompt": "Two\\u001b[2J\\u009b?", "answer": null}\n'
    assert "No answer in 1 of 2 rows" in err


def test_all_columns_are_printed_as_valid_json(cli, tmp_path):
    row = {"problem": "a", "image": {"bytes": b"1234"}, "level": float("nan")}
    pq.write_table(pa.Table.from_pylist([row, row]), tmp_path / "a.parquet")

    _, out, _ = cli("data", tmp_path / "a.parquet", "--all-columns", "-n", "1")

    assert json.loads(out) == {
        "prompt": "a",
        "answer": None,
        "problem": "a",
        "image": {"bytes": "<4 bytes>"},
        "level": None,
    }


def test_a_broken_row_exits_with_status_2_before_anything_is_printed(cli, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')

    status, out, err = cli("data", tmp_path / "a.jsonl")

    assert (status, out) == (2, "")
    assert "a.jsonl, line 2" in err


def test_it_needs_no_pytorch_and_stops_quietly_when_its_reader_leaves(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"{n:099}", "answer": n} for n in range(3000)])
    program = "import sys; sys.modules['torch'] = None; from covey.cli import main; main()"

    with subprocess.Popen(
        [sys.executable, "-c", program, "data", path], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        first = process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert json.loads(first)["answer"] == "0"
