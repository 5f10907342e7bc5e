"""The native ops, each beside a reference implementation in pure torch, which is the fallback.

No other package calls native code.
"""

from torchfast.ops import backends, cuda
from torchfast.ops.backends import backend, use_backend
from torchfast.ops.library import ema_update_

__all__ = ["backend", "ema_update_", "use_backend"]

backends.register_loader("cuda", cuda.load_for)
