"""What a parameter is to a model."""

from typing import NamedTuple

from torch import Tensor

MOST_COLOURS = 4  # the channels of an image


class Layout(NamedTuple):
    """Which axes of a weight form a matrix. The fields are options of a group of `Muon`."""

    stacked: bool = False
    row_axes: int = 1
    transposed: bool = False


class Role(NamedTuple):
    """Which optimizer a parameter gets (`rule`, "muon" or "adamw"), why, and whether it decays.

    `layout` says which of its axes form a matrix. It is None if that is not known, or if the
    parameter is not a matrix in a matmul.
    """

    rule: str
    reason: str
    layout: Layout | None = None
    decays: bool = True
    interleaves: int = 1  # the number of parts whose outputs are known to take turns


VECTOR = Role("adamw", "a bias, a scale or another vector", decays=False)
EMBEDDING = Role("adamw", "an embedding")
DEPTHWISE = Role("adamw", "a depthwise filter", Layout())
FIRST_CONV = Role("adamw", "the conv that reads the image", Layout())
FILTER = Role("muon", "a filter", Layout())


def hidden(layout: Layout) -> Role:
    return Role("muon", "a stack of matrices" if layout.stacked else "a hidden matrix", layout)


def as_output(role: Role) -> Role:
    return role._replace(rule="adamw", reason="an output layer")


def is_vector(parameter: Tensor) -> bool:
    return sum(size > 1 for size in parameter.shape) <= 1
