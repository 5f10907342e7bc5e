"""Watches the Python calls of one thread, without replacing any function."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def python_calls_watched(on_call: Callable[[FrameType], None]) -> Iterator[None]:
    """Calls `on_call` with the frame of each Python function that this thread enters."""

    def on_event(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            on_call(frame)

    previous: Any = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        if previous is None or callable(previous):
            sys.setprofile(previous)
        else:  # cProfile, before Python 3.12
            previous.enable()
