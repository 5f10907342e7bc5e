"""Lion against timm's. The tests of the step, the skipping and the EMA hold for every rule."""

import pytest
import torch
from optimizers import everything_in, parameters, widened
from support import same_bits
from torch import nn

import torchfast
from torchfast.optim import Lion

timm = pytest.importorskip("timm.optim")


@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.3, "maximize": True}, {"betas": (0.0, 0.5)}]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-12)])
def test_a_clipped_run_equals_timms_and_the_states_load_both_ways(
    device, options, dtype, tolerance
):
    ours = parameters(device, dtype)
    theirs = [nn.Parameter(widened(p)) for p in ours]
    optimizer = Lion(ours, 0.01, max_grad_norm=30, **options)
    reference = timm.Lion(theirs, 0.01, **options)
    for step in range(12):
        for i, (own, other) in enumerate(zip(ours, theirs, strict=True)):
            own.grad = None if i == step else torch.randn_like(own) * (step % 3)
            other.grad = None if i == step else widened(own.grad)
        nn.utils.clip_grad_norm_(theirs, 30)
        optimizer.step(), reference.step()
        if step == 6:
            states = optimizer.state_dict(), reference.state_dict()
            reference.load_state_dict(states[0]), optimizer.load_state_dict(states[1])
    found = [widened(t) for t in everything_in(optimizer)]
    torch.testing.assert_close(found, everything_in(reference), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_kernel_and_its_average_have_the_bits_of_the_twin(device, dtype):
    def run():
        torch.manual_seed(0)
        model = nn.ParameterList(parameters(device, dtype))
        optimizer = Lion(model, 0.001, weight_decay=0.1)
        ema = torchfast.ModelEMA(model, 0.5, tau=0).attach(optimizer)
        for _ in range(3):
            for parameter in model:
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        return everything_in(optimizer), ema.ema.state_dict()

    found = run()
    with torchfast.use_backend("torch"):
        expected = run()
    assert all(map(same_bits, found[0], expected[0]))
    torch.testing.assert_close(found[1], expected[1])


def test_what_would_be_another_optimizer_is_refused():
    ours = parameters("cpu")
    with pytest.raises(ValueError, match="beta2 must be between 0 and 1"):
        Lion(ours, betas=(0.9, 1.5))
    with pytest.raises(ValueError, match="caution"):
        Lion(ours).load_state_dict(timm.Lion(ours, caution=True).state_dict())
    ours[0].grad = torch.ones(())
    (adam := torch.optim.AdamW(ours)).step()
    with pytest.raises(ValueError, match="one of Adam"):
        Lion(ours).load_state_dict(adam.state_dict())
