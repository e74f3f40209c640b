"""The tasks' rewards, and the limits on generated code."""

import socket

import pytest

from covey import UserError
from covey.recipes.memgen import grading, sandbox
from covey.recipes.memgen.config import CodeConfig

TESTS = "from solution import double\n\ndef test_double():\n    assert double(2) == 4\n"
RIGHT = "def double(x):\n    return 2 * x\n"
LIMITS = {"allow_unsandboxed": True, "timeout": 30}

needs_bubblewrap = pytest.mark.skipif(bool(sandbox.find_obstacle()), reason=f"bubblewrap: {sandbox.find_obstacle()}")


def score(completion, tests=TESTS, **limits):
    return grading.code(CodeConfig(**LIMITS | limits), [completion], [tests], ["double"])[0]


def test_the_first_box_counts():
    cases = [(r"\boxed{1,000} \boxed{3}", "1000", 1), (r"\boxed{3} \boxed{7}", "7", 0), ("7", "7", 0)]
    cases += [(r"\boxed{\text{(B)}}", "B", 1), (r"\boxed{B, C}", "B", 0), (r"\boxed{A}", "B", 0)]
    completions, golds, expected = map(list, zip(*cases, strict=True))
    assert grading.boxed(completions, golds) == expected


def test_trivia_takes_one_answer_from_the_last_turn():
    cases = {
        "<answer>The Isle-of Man.</answer>": 1,
        "<answer>Jersey, Isle of Man or Sark</answer>": 0.5,
        "<information><answer>isle of man</answer></information> hm": 0,
        "<answer> </answer>": 0,
    }
    assert grading.trivia(0.5, list(cases), [["isle of man", "mann"]] * 4) == list(cases.values())


def test_code_keeps_its_imports_and_helpers_and_may_use_pytest():
    completion = (
        "```python\nimport math\ndef two():\n    return math.isqrt(4)\ndef twice(x):\n    return two() * x\n```"
    )
    tests = "import pytest\n@pytest.mark.parametrize('x', [1, 2])\ndef test_it(x):\n    assert double(x) == x + x\n"
    assert score(f"Here:\n{completion}\nUse:\n```python\nprint(undefined)\n```", tests) == 1


@pytest.mark.parametrize(
    ("before", "limits"),
    [
        pytest.param("import os\nos._exit(0)", {}, id="exits with 0"),
        pytest.param("import pytest\npytest.exit('', 0)", {}, id="ends pytest with 0"),
        pytest.param("while True: pass", {"timeout": 0.5}, id="time"),
        pytest.param("x = bytearray(300 << 20)", {"memory_mb": 256}, id="memory"),
        pytest.param("print('x' * 20_000, flush=True)", {"max_output_kb": 10}, id="output"),
        pytest.param(
            "import subprocess\nfor p in [subprocess.Popen(['sleep', '2']) for _ in range(6)]: p.wait()",
            {"max_processes": 3},
            id="processes",
        ),
    ],
)
def test_right_code_earns_nothing_if_it_leaves_early_or_passes_a_limit(before, limits):
    assert score(f"{before}\n{RIGHT}", **limits) == 0


def test_wrong_code_earns_nothing_even_with_tests_of_its_own():
    assert score("def double(x):\n    return x\ndef test_double():\n    pass") == 0


@needs_bubblewrap
def test_sandboxed_code_has_only_its_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_SECRET", "1")
    (tmp_path / "private").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        tests = f"""
import os, socket, sys, pytest
def test_confined():
    open("note", "w").close()
    assert "TRAINER_SECRET" not in os.environ and not os.path.exists({str(tmp_path / "private")!r})
    assert all(os.statvfs(path).f_flag & os.ST_RDONLY for path in ("/", "/usr", "/dev", sys.prefix))
    with pytest.raises(OSError):
        open({str(tmp_path / "written")!r}, "w")
    with pytest.raises(OSError):
        socket.create_connection({server.getsockname()!r}, 1)
"""
        assert score(RIGHT, tests, allow_unsandboxed=False) == 1
    assert not (tmp_path / "written").exists()


def test_without_bubblewrap_the_user_must_opt_in(monkeypatch):
    monkeypatch.setattr(sandbox, "find_obstacle", lambda: "`bwrap` is not installed")
    monkeypatch.setenv("TRAINER_SECRET", "1")
    with pytest.raises(UserError, match=r"code\.allow_unsandboxed=true"):
        score(RIGHT, allow_unsandboxed=False)
    assert score(f"import os\nassert 'TRAINER_SECRET' not in os.environ\n{RIGHT}") == 1
