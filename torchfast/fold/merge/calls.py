"""Observes the Python calls of one thread through `sys.setprofile`, without patching anything."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def observe_python_calls(
    on_call: Callable[[FrameType], None], on_builtin: Callable[[str, FrameType], None] | None = None
) -> Iterator[None]:
    """Calls `on_call` with the frame of each Python function this thread enters in the context.

    `on_builtin` gets the name of each C function that is called, and the frame that calls it.
    """

    def on_event(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            on_call(frame)
        elif event == "c_call" and on_builtin:
            on_builtin(argument.__name__, frame)

    previous: Any = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        if previous is None or callable(previous):
            sys.setprofile(previous)
        else:  # cProfile, before Python 3.12
            previous.enable()
