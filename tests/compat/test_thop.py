import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from torchfast.compat import thop as hooks

thop = pytest.importorskip("thop")


def profiled(module, x, custom):
    name = "count_" + type(module).__name__.lower().replace("cell", "_cell")
    custom_ops = {type(module): getattr(hooks, name)} if custom else {}
    return thop.profile(nn.Sequential(module), (x,), custom_ops=custom_ops, verbose=False)[0]


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
def test_the_hooks_agree_with_thop_on_plain_batches(kind):
    module, x = getattr(nn, kind)(4, 5), torch.ones((3, 4) if "Cell" in kind else (2, 3, 4))
    assert profiled(module, x, custom=True) == profiled(module, x, custom=False) > 0


def test_packed_and_unbatched_input_cost_their_tokens():
    per_token = 4 * 16 * 24 + 16 * 16
    packed = pack_sequence([torch.ones(n, 8) for n in (5, 3, 2, 1)])
    for x in (packed, torch.ones(11, 8)):
        assert profiled(nn.LSTM(8, 16), x, custom=True) == 11 * per_token
