"""Delays Ctrl-C, and any other signal, until a block has finished.

Python runs signal handlers only between its own instructions, so a single native call needs none of
this.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import compress
from typing import Any

_SIGNALS = tuple(map(int, signal.valid_signals()))
# The public forms of these try to turn each handler into an enum, which takes most of their time.
_handler_of, _set_handler = vars(signal)["_signal"].getsignal, vars(signal)["_signal"].signal
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else None
_Action = ctypes.c_uint64 * 32  # room for any system's `struct sigaction`


class SignalsHeld:
    """Replaces the signal handlers for a `with` block, then runs those whose signals arrived.

    A signal that arrives in a frame for which `may_interrupt` is true is handled at once.
    """

    def __init__(self, may_interrupt: Callable[[Any], bool] | None = None) -> None:
        self._may_interrupt = may_interrupt
        self._replaced: list[tuple[int, Any, Any]] = []
        self._arrived: list[tuple[Any, ...]] = []

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # no other runs handlers
            return
        try:
            for number in compress(_SIGNALS, map(callable, map(_handler_of, _SIGNALS))):
                handler, action = _handler_of(number), _Action()
                if _sigaction:  # a C library may have put a handler of its own before Python's
                    _sigaction(number, None, action)
                self._replaced.append((number, handler, action))
                _set_handler(number, partial(self._receive, handler))
        except BaseException:  # a handler that was still in its place has raised
            self.__exit__()
            raise

    def _receive(self, handler: Any, number: int, frame: Any) -> None:
        if self._may_interrupt and self._may_interrupt(frame):
            handler(number, frame)
        else:
            self._arrived.append((handler, number, frame))

    def deliver(self) -> None:
        """Runs the handlers of the signals that have arrived: all of them, even if one raises."""
        if self._arrived:
            with ExitStack() as stack:
                while self._arrived:
                    stack.callback(*self._arrived.pop())

    def __exit__(self, *_: object) -> None:
        try:
            while self._replaced:
                number, handler, action = self._replaced[-1]
                _set_handler(number, handler)
                if _sigaction:
                    _sigaction(number, action, None)
                self._replaced.pop()
        finally:
            if self._replaced:  # a handler that is back in its place has raised
                self.__exit__()
            self.deliver()
