from torchfast.ops import _cpu
from torchfast.ops.cuda import Host

# The methods of the CPU's Device, but for `watch` and `fingerprint`.
class Device(_cpu.Device):
    def __init__(self, tensor: type, parameter: type, index: int, host: Host, /) -> None: ...
