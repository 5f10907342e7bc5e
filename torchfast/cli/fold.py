"""Fold a model, print the report, and write a checked .onnx or .pt2 file."""

import argparse
import pickle
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import torchfast
from torchfast.cli import model
from torchfast.common._extras import needing
from torchfast.common._reach import tensors_in
from torchfast.common._running import Example
from torchfast.fold.verify import compare_results, run_in_eval_mode

_LEVELS: dict[str, Any] = {"none": False, "stable": True, "all": "all"}


def configure(parser: argparse.ArgumentParser) -> None:
    model.add_arguments(parser)
    parser.add_argument("--weights", type=Path, help="a state_dict, of torch.save or safetensors")
    parser.add_argument("-o", "--out", type=Path, required=True, help="a .onnx or .pt2 file")
    parser.add_argument(
        "--reparameterize", choices=_LEVELS, default="all", help="which merges to make"
    )


def run(options: argparse.Namespace) -> None:
    out = options.out.expanduser()
    if out.suffix not in _WRITERS:
        raise ValueError(f"the output must end in .onnx or .pt2, unlike {out.name}")
    module, shapes = model.load(options, is_pretrained=options.weights is None)
    if options.weights:
        module.load_state_dict(_read_weights(options.weights.expanduser()))
    generator = torch.Generator().manual_seed(0)
    example, other = (tuple(_random_like(x, generator) for x in shapes) for _ in range(2))
    fused, report = torchfast.fuse_model(
        module, example, reparameterize=_LEVELS[options.reparameterize]
    )
    print(report)

    expected = list(tensors_in(run_in_eval_mode(module, Example(other, {}))))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fold-", dir=out.parent) as drafts:
        found = _WRITERS[out.suffix](_TensorsOnly(fused), example, other, Path(drafts, out.name))
        error, fits = compare_results(module, expected, found)
        if not fits:
            raise ValueError(
                f"the exported model differs from the original by up to {error:.3g}, "
                "so no file was written"
            )
        for draft in Path(drafts).iterdir():  # ONNX keeps weights beyond 2 GB in a second file
            draft.replace(out.with_name(draft.name))
    print(f"\nWrote {out}. On a new input it differs from the original by at most {error:.1e}.")


class _TensorsOnly(nn.Module):
    """Returns the tensors of a result, so that the file opens without the model's library."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, *args: Tensor) -> Tensor | tuple[Tensor, ...]:
        result = self.model(*args)
        return result if isinstance(result, Tensor) else tuple(tensors_in(result))


def _random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Integers are ones, which are valid both as token ids and as a mask."""
    if not tensor.is_floating_point():
        return torch.ones_like(tensor)
    return torch.randn(tensor.shape, generator=generator).to(tensor.dtype)


def _read_weights(path: Path) -> Any:
    if path.suffix == ".safetensors":
        with needing("export"):
            from safetensors.torch import load_file
        return load_file(path)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, KeyError) as error:
        raise ValueError(f"{path} is not a state_dict that torch.save has written") from error
    return state.get("state_dict", state) if isinstance(state, dict) else state


def _write_program(fused: nn.Module, example: Any, other: Any, path: Path) -> list[Tensor]:
    """Returns what the written file computes for `other`."""
    torch.export.save(torch.export.export(fused, example), path)
    with torch.no_grad():
        return list(tensors_in(torch.export.load(path).module()(*other)))


def _write_onnx(fused: nn.Module, example: Any, other: Any, path: Path) -> list[Tensor]:
    """Returns what ONNX Runtime computes with the written file for `other`."""
    with needing("export"):
        import onnxruntime
        import onnxscript  # noqa: F401

    names = [f"input_{position}" for position in range(len(example))]
    torch.onnx.export(fused, example, path, input_names=names, external_data=False, verbose=False)
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    given = dict(zip(names, other, strict=True))
    inputs = {each.name: given[each.name].numpy() for each in session.get_inputs()}
    return list(map(torch.from_numpy, session.run(None, inputs)))


_WRITERS = {".onnx": _write_onnx, ".pt2": _write_program}
