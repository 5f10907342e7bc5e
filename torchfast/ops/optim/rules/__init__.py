"""The update rules in pure torch: the reference implementations of those in csrc/math/rules."""

from torchfast.ops.optim.rules.adam import Adam, AmsGrad
from torchfast.ops.optim.rules.lion import Lion
from torchfast.ops.optim.rules.muon import MatrixOptions, Muon, MuonUpdate
from torchfast.ops.optim.rules.rule import History, Rule
from torchfast.ops.optim.rules.sgd import MomentumSgd, Sgd

__all__ = ["Adam", "AmsGrad", "History", "Lion", "MomentumSgd", "Muon", "MuonUpdate", "Rule", "Sgd"]

# One instance of each rule that has a kernel, for the self-check that a GPU must pass.
EXAMPLES: list[Rule] = [
    Adam(0.25, 0.5, False, beta1=0.5, beta2=0.75, eps=1e-8, decoupled_weight_decay=True),
    Sgd(0.25, 0.5, False),
    MomentumSgd(0.25, 0.5, False, momentum=0.5, dampening=0.75, nesterov=True),
    Lion(0.25, 0.5, False, beta1=0.5, beta2=0.75),
    Muon(0, 0, False, momentum=0.75, nesterov=True, matrices=MatrixOptions((1, 0, 0), 1, 0)),
    MuonUpdate(0.25, 0.5, False, cautious_weight_decay=True),
]
