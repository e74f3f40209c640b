"""Turns a request to stop into a flag, so that the run can finish its step and save."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType

log = logging.getLogger(__name__)

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1")
_ECHO_SECONDS = 1.0
"""A launcher passes on the Ctrl-C that its children have just had from the terminal. That is not a second one."""


@dataclass
class StopRequest:
    signal: int = 0
    at: float = 0.0


@contextmanager
def catching_signals() -> Iterator[StopRequest]:
    request = StopRequest()

    def note(number: int, frame: FrameType | None) -> None:
        if not request.signal:
            request.signal, request.at = number, time.monotonic()
            log.warning("Stopping after this step, with a checkpoint. Press Ctrl-C again to stop at once.")
        elif number == signal.SIGINT and time.monotonic() - request.at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
                stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield request
