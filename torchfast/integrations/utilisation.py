"""The meter behind the MFU callbacks of all frameworks. Its failures never stop the run."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchfast import FlopMeter, FlopReport, Flops, Throughput
from torchfast.common import _text
from torchfast.common._reach import tensors_in
from torchfast.flops.meter import checked_peak
from torchfast.flops.peaks import peak_of, share_of_convolutions
from torchfast.integrations.batch_costs import BatchCosts, Work

Cost = Flops | float | Callable[[Any], Flops | float] | None
_OF_FLOPS = "mfu", "hfu", "flops_per_second"


class BatchMeter:
    def __init__(
        self, peak: float | Literal["auto"], cost: Cost, tokens: Callable[[Any], Any] | None
    ) -> None:
        self._peak = None if peak == "auto" else checked_peak(peak)
        self._cost, self._tokens = cost, tokens or _tokens_in
        self._parameters: list[nn.Parameter] = []
        self._meter, self._is_interrupted = FlopMeter(0), True
        self._work = Work(0.0, 0.0)
        self._knows_flops = True
        self.latest: Throughput | None = None

    def start(
        self, model: nn.Module, device: torch.device, dtype: torch.dtype, devices: int = 1
    ) -> None:
        self._parameters = list(model.parameters())
        self._costs = BatchCosts()
        self._knows_flops = True
        self._device, self._dtype, self._devices = device, dtype, devices
        # Until the first count, estimate the convolutions' share of FLOPs by their share of
        # weights.
        filters = sum(each.numel() for each in self._parameters if each.ndim > 3)
        matrices = sum(each.numel() for each in self._parameters if each.ndim > 1)
        self._share_of_filters = filters / max(matrices, 1)
        self._latest_report: FlopReport | None = None
        try:
            peak = self._peak_now()
        except ValueError as error:
            peak = None
            warnings.warn(f"MFUCallback logs no MFU: {error}", stacklevel=2)
        self._meter, self._knows_peak = FlopMeter(0, peak, device=device), peak is not None
        self.interrupt()

    def _peak_now(self) -> float:
        report = self._latest_report
        convolutions = self._share_of_filters if report is None else share_of_convolutions(report)
        return self._devices * (self._peak or peak_of(self._device, self._dtype, convolutions))

    def interrupt(self) -> None:
        """Starts a new measurement at the next batch, which leaves out a validation or a save."""
        self._is_interrupted = True

    def add(self, batch: Any, count: Callable[[], FlopReport]) -> None:
        """Adds a batch's FLOPs, tokens and samples to the meter. Call it before the batch runs.

        `count()` gives the batch's `FlopReport` if one is needed, and its time is measured too.
        """
        if self._is_interrupted:
            self._is_interrupted = False
            self._reset()
        tokens = None
        try:
            tokens = self._tokens(batch)
            tokens = None if tokens is None else int(tokens)
            if self._knows_flops:
                model, hardware = self._work_of(batch, count)
                self._work = Work(self._work.model + model, self._work.hardware + hardware)
        except Exception as error:
            if self._knows_flops:
                warnings.warn(
                    f"MFUCallback cannot count this step ({_text.brief(error)}), and logs no FLOPs "
                    "from here on; give it `cost=`",
                    stacklevel=2,
                )
            self._knows_flops, tokens = False, tokens if isinstance(tokens, int) else None
        samples = next((len(each) for each in tensors_in(batch) if each.ndim), None)
        self._meter.step(tokens=tokens, samples=samples)

    def _work_of(self, batch: Any, count: Callable[[], FlopReport]) -> Work:
        cost = self._cost(batch) if callable(self._cost) else self._cost
        if cost is None:
            trained = bytes(parameter.requires_grad for parameter in self._parameters)
            work, cost = self._costs.of(batch, trained, count)
        elif isinstance(cost, Flops):
            work = Work(cost.model_flops, cost.hardware_flops)
        else:
            return Work(float(cost), float(cost))
        if isinstance(cost, FlopReport):
            self._latest_report = cost
        return work

    def _reset(self) -> None:
        self._meter.reset()
        self._work = Work(0.0, 0.0)

    def metrics(self) -> dict[str, float]:
        """Returns MFU, HFU, and FLOPs, tokens and samples a second since the last call.

        It synchronizes with the GPU, and leaves out figures that are not known. The dict is empty
        if no batch has run.
        """
        if self._is_interrupted or not (throughput := self._meter.read()).steps:
            return {}
        model, hardware = (float(each) / throughput.seconds for each in self._work)
        self._reset()
        peak = self._peak_now() if self._knows_peak and self._knows_flops else None
        mfu, hfu = (model / peak, hardware / peak) if peak else (None, None)
        self.latest = dataclasses.replace(
            throughput, flops_per_second=hardware, utilisation=hfu, mfu=mfu, hfu=hfu
        )
        names = *_OF_FLOPS * self._knows_flops, "tokens_per_second", "samples_per_second"
        return {name: value for name in names if (value := getattr(self.latest, name)) is not None}


def _tokens_in(batch: Any) -> int | None:
    """Counts a batch's `input_ids`, or sentence-transformers' columns like `anchor_input_ids`."""
    if not isinstance(batch, Mapping):
        return None
    if isinstance(batch.get("input_ids"), Tensor):
        return batch["input_ids"].numel()
    sizes = [value.numel() for key, value in batch.items() if str(key).endswith("_input_ids")]
    return sum(sizes) if sizes else None
