"""Runs inside the sandbox, beside `solution.py` and `test_solution.py`. It imports nothing of covey's.

It reads its orders from standard input, and answers on a pipe: one byte when it is ready, and the orders' password
once every test has passed. So no exit status, and nothing printed, can pass for success.
"""

import json
import os
import resource
import sys
from typing import Any


class _Tally:
    """A pytest plug-in. A skipped test has not passed."""

    def __init__(self) -> None:
        self.collected = self.passed = 0

    def pytest_collection_finish(self, session: Any) -> None:
        self.collected = len(session.items)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.passed += report.when == "call" and report.passed


def main() -> None:
    import pytest

    orders = json.load(sys.stdin)
    for name, limit in orders["limits"].items():
        hard = resource.getrlimit(getattr(resource, name))[1]
        # macOS refuses a limit on address space. The parent watches memory as well.
        if sys.platform != "darwin" or name != "RLIMIT_AS":
            resource.setrlimit(getattr(resource, name), (limit if hard < 0 else min(limit, hard),) * 2)
    os.write(orders["pipe"], b".")
    tally = _Tally()
    options = ["-qxs", "--assert=plain", "--tb=no", "-p", "no:cacheprovider", "--noconftest", "-c", "pytest.ini"]
    if pytest.main([*options, "test_solution.py"], plugins=[tally]) == 0 and tally.passed == tally.collected > 0:
        os.write(orders["pipe"], orders["password"].encode())
    os._exit(0)


if __name__ == "__main__":
    main()
