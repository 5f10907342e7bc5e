"""Removes the fake or meta tensors that a run without data leaves in a model's caches."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchfast.common._reach import tensors_within
from torchfast.common._running import clear_caches


@contextmanager
def caches_restored(
    model: nn.Module,
    is_stale: Callable[[Tensor], bool],
    has_stale: Callable[[], bool] = lambda: True,
) -> Iterator[None]:
    """On exit, removes the tensors for which `is_stale` is true from caches outside the model.

    Class attributes, globals and their dicts, for the model's classes and the Python modules that
    define them, get back their earlier entries. Any `functools.lru_cache` with such a tensor is
    emptied; that search is skipped if `has_stale()` is false.
    """
    classes = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    owners = classes | {sys.modules[c.__module__] for c in classes if c.__module__ in sys.modules}
    tables: list[tuple[Any, Any, Any]] = []  # Each has a function to set and one to delete a key.
    for owner in owners:
        tables.append((vars(owner), partial(setattr, owner), partial(delattr, owner)))
        dicts = [value for value in vars(owner).values() if issubclass(type(value), dict)]
        tables += [(table, table.__setitem__, table.__delitem__) for table in dicts]
    copies = [dict(table) for table, _, _ in tables]
    try:
        yield
    finally:
        if has_stale():
            clear_caches(is_stale)
        for (table, assign, delete), before in zip(tables, copies, strict=True):
            changed = [key for key, value in table.items() if before.get(key) is not value]
            for key in changed:
                if not any(map(is_stale, tensors_within([table[key]], 1))):
                    continue
                if key in before:
                    assign(key, before[key])
                else:
                    delete(key)
