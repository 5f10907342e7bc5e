"""Runs the writes of a step so that Ctrl-C, or any other signal, comes before or after them all."""

import ctypes
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from types import BuiltinFunctionType
from typing import Any

Call = partial[Any]

_SIGNALS = tuple(map(int, signal.valid_signals()))
# The public forms of these try to turn each handler into an enum, which takes most of their time.
_handler_of, _set_handler = vars(signal)["_signal"].getsignal, vars(signal)["_signal"].signal
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else None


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
    with _signals_held():
        for call in calls:
            call()


@contextmanager
def _signals_held() -> Iterator[None]:
    """Runs the handlers of the signals that arrive during the block after it."""
    is_holding = True

    def hold(handler: Any, *arguments: Any) -> None:
        arrived.callback(handler, *arguments) if is_holding else handler(*arguments)

    with ExitStack() as arrived, ExitStack() as restoring:
        try:
            if threading.current_thread() is threading.main_thread():  # no other runs handlers
                for number in compress(_SIGNALS, map(callable, map(_handler_of, _SIGNALS))):
                    handler = _handler_of(number)
                    if _sigaction:  # a C library may have put its own handler before Python's
                        _sigaction(number, None, action := ctypes.create_string_buffer(256))
                        restoring.callback(_sigaction, number, action, None)
                    restoring.callback(_set_handler, number, handler)
                    _set_handler(number, partial(hold, handler))
            yield
        finally:
            is_holding = False
