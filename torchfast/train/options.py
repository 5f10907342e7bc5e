"""The nested options of a TrainerDesc. Their keys are also the keyword arguments of the hooks."""

import re
from dataclasses import dataclass
from typing import Literal

from torchfast.common import _checks
from torchfast.common._config import Config
from torchfast.ema.timing import Timing


@dataclass(frozen=True, kw_only=True)
class Ema(Config):
    decay: float = 0.9999
    tau: float = 2000.0
    start: int = 0
    every: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        Timing.of(self.decay, self.tau, self.start, self.every)


@dataclass(frozen=True, kw_only=True)
class Dump(Config):
    """The keys of `dump`, which writes JSON Lines to `part-[<tag>-]<rank>-<n>`.

    Each rank writes what it has: its samples, its stage's fields, its rows of a sharded table, and
    its own mean `loss`. NaN and infinity are written as strings.

    Args:
        directory: Where the files go.
        fields: The names of the values in each sample's line, which also has its `id`.
        parameters: The names of the values in each batch's line.
        files: The number of files that each rank writes to, round-robin.
        decimals: The number of decimals to round floats to.
        mode: What happens to the files of an earlier run; "create" refuses to start beside them.
            A resumed run appends, and so repeats the batches since its checkpoint.
        tag: A part of the files' names.
        values_only: Writes a list without names.
        converter: A program and its arguments, such as `["gzip"]`, through which the lines pass.
        interval: Keeps about one in this many samples.
        sampling: Chooses the samples to keep at random, or by a stable hash of their `id`.
    """

    directory: str
    fields: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    files: int = 1
    decimals: int | None = None
    mode: Literal["create", "overwrite", "append"] = "create"
    tag: str = ""
    values_only: bool = False
    converter: tuple[str, ...] = ()
    interval: int = 1
    sampling: Literal["random", "hash"] = "random"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("interval")
        _checks.real("files", self.files, 1, 256)
        _checks.real("decimals", self.decimals or 0, 0, 17)
        if not (self.fields or self.parameters):
            raise ValueError("a dump needs fields or parameters")
        if not re.fullmatch(r"[\w.-]{0,60}", self.tag):
            raise ValueError(f"the tag {self.tag!r} may have up to 60 letters, digits and _.-")


@dataclass(frozen=True, kw_only=True)
class Counters(Config):
    """The options of `TrainerDesc.counters`, which counts the use of each embedding table row.

    It is meant for models that predict clicks. Each row has two counts: "shows", how often it was
    looked up, and "clicks", the sum of the batch's "click" values (or else targets) over those
    lookups. Every rank holds all the counts, and `Result.counters` returns them. Pass them to
    `fit(counters=)` to continue from them; inference with `cvm` requires that.

    Args:
        tables: The names of the embedding modules to count.
        cvm: Short for "continuous value model": gives the model the counts as two more features.
            Each looked-up vector is 2 longer, and starts with `ln(shows + 1)` and
            `ln(clicks + 1) - ln(shows + 1)`.
        rare_below: A row with fewer shows than this is rare. The loss of a sample that uses it gets
            a weight of at least `ln(e + rare_ratio * (1 - shows / rare_below))`.
        rare_ratio: How strongly rare rows raise that weight. Give both options or neither.
    """

    tables: tuple[str, ...]
    cvm: bool = False
    rare_below: int | None = None
    rare_ratio: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("rare_below", "rare_ratio")
        if not self.tables:
            raise ValueError("counters need the names of their tables")
        if (self.rare_below is None) != (self.rare_ratio is None):
            raise ValueError(
                "instance weights need both rare_below and rare_ratio, which raise the loss of "
                "samples with rare ids; give both or neither"
            )


@dataclass(frozen=True, kw_only=True)
class Copy(Config):
    """The options of `TrainerDesc.copy`, which copies tensors of the model onto others in it.

    Embedding tables or other tensors are copied every `period` batches, and at the end of a run.

    Args:
        sources: The names of the tables or tensors to copy.
        destinations: For each source, the name of the table or tensor to overwrite.
        period: The number of batches between two copies.
        touched_only: Copies only the rows that have had a gradient since the last copy.
    """

    sources: tuple[str, ...]
    destinations: tuple[str, ...]
    period: int = 100
    touched_only: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("period")
        if not 0 < len(self.sources) == len(self.destinations):
            raise ValueError(
                f"a copy has {len(self.sources)} sources for {len(self.destinations)} destinations"
            )
