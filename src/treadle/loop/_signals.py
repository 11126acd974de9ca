"""Turning SIGTERM and Ctrl-C into a request to stop between steps."""

import signal
import threading
from types import FrameType
from typing import Any, NoReturn, Self


class Signals:
    """Inside `with`, notes the first signal in `received`. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            # None stands for a handler that was not set from Python, and cannot be put back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number


def leave(number: int) -> NoReturn:
    """Does what the signal would have done, now that the run is saved."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
