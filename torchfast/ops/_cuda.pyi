from torchfast.ops import _cpu
from torchfast.ops.cuda import Host
from torchfast.ops.internals import TorchInterface

# It has the methods of the CPU's Device, except `change_detector` and `are_apart`.
class Device(_cpu.Device):
    def __init__(self, torch: TorchInterface, index: int, host: Host, /) -> None: ...
