"""A reference for the callbacks: the average of the weights after each step that changed them."""

import torch


def floats_of(model):
    """In float64. The names are those of the state_dict."""
    state = model.state_dict()
    return {
        name: value.detach().cpu().double()
        for name, value in state.items()
        if value.is_floating_point()
    }


class Reference:
    DECAY = 0.75

    def __init__(self, model):
        self.model, self.updates = model, 0
        self.live = {name: value.clone() for name, value in floats_of(model).items()}
        self.average = dict(self.live)

    def look(self):
        now = {name: value.clone() for name, value in floats_of(self.model).items()}
        if any(
            not torch.equal(now[name], self.live[name]) for name, _ in self.model.named_parameters()
        ):
            self.updates += 1
            self.average = {k: v.lerp(now[k], 1 - self.DECAY) for k, v in self.average.items()}
        self.live = now


def assert_holds(model, weights):
    torch.testing.assert_close(floats_of(model), weights, rtol=1e-5, atol=1e-6)
