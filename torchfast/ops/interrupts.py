"""Runs the writes of a step so that Ctrl-C, or any other signal, comes before or after them all."""

import ctypes
import os
import signal
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import compress
from types import BuiltinFunctionType
from typing import Any

Call = partial[Any]

_SIGNALS = tuple(map(int, signal.valid_signals()))
# The public forms of these try to turn each handler into an enum, which takes most of their time.
_handler_of, _set_handler = vars(signal)["_signal"].getsignal, vars(signal)["_signal"].signal
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else None
_Action = ctypes.c_uint64 * 32  # room for any system's `struct sigaction`


def run_uninterrupted(calls: Sequence[Call]) -> None:
    """Makes the calls in order.

    Python runs signal handlers only between its own instructions. The usual step consists of native
    calls, and a loop in C over those has none. Otherwise the signals are held back meanwhile.
    """
    for call in calls:
        if type(getattr(call.func, "__func__", call.func)) is not BuiltinFunctionType:
            break
    else:
        deque(map(partial.__call__, calls), maxlen=0)
        return
    hold = _SignalHold()
    try:
        hold.begin()
        for call in calls:
            call()
    finally:
        hold.end()


class _SignalHold:
    """Stands in for the signal handlers, and at the end runs those whose signals have arrived."""

    def __init__(self) -> None:
        self._replaced: list[tuple[int, Any, Any]] = []
        self._arrived: list[Call] = []

    def begin(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # no other runs handlers
            return
        for number in compress(_SIGNALS, map(callable, map(_handler_of, _SIGNALS))):
            handler, action = _handler_of(number), _Action()
            if _sigaction:  # a C library may have put a handler of its own before Python's
                _sigaction(number, None, action)
            self._replaced.append((number, handler, action))
            _set_handler(number, partial(self._receive, handler))

    def _receive(self, handler: Any, *arguments: Any) -> None:
        self._arrived.append(partial(handler, *arguments))

    def end(self) -> None:
        try:
            while self._replaced:
                number, handler, action = self._replaced[-1]
                _set_handler(number, handler)
                if _sigaction:
                    _sigaction(number, action, None)
                self._replaced.pop()
        finally:
            if self._replaced:  # a handler that is back in its place has raised
                self.end()
            if self._arrived:
                with ExitStack() as stack:  # it runs them all, even if one raises
                    while self._arrived:
                        stack.callback(self._arrived.pop())
