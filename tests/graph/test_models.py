"""Models whose layouts, conversions, operators or caches a trace on shapes could get wrong."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from torchfast import export_graphs, graph
from torchfast.common._reach import tensors_in
from torchfast.dry_run.meta_kernels import call_on_meta


class Applying(nn.Module):
    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(self.layer, x)


def assert_reproduced(model, x, directory):
    """Compares all three graphs with eager mode."""
    twin = copy.deepcopy(model)
    infer, forward, backward = (
        graph.load(record.path) for record in export_graphs(model, x, directory=directory)
    )
    expected = list(tensors_in(copy.deepcopy(model).eval()(x)))
    torch.testing.assert_close(list(infer(*infer.inputs_from(model, x))), expected)

    torch.manual_seed(1)
    expected = list(tensors_in(twin(x)))
    torch.manual_seed(1)
    found = forward(*forward.inputs_from(model, x))
    torch.testing.assert_close(list(found[: len(expected)]), expected)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())

    roots = [output for output in expected if output.requires_grad]
    seeds = [torch.randn(root.shape) / root.numel() for root in roots]
    torch.autograd.backward(roots, seeds)
    sources = [value.source for value in backward.outputs]
    torch.testing.assert_close(
        dict(zip(sources, backward(*found[len(expected) :], *seeds), strict=True)),
        {
            f"gradient of {name}": p.grad
            for name, p in twin.named_parameters()
            if p.grad is not None
        },
    )


LAYERS = {
    "Conv1d": (lambda: nn.Conv1d(6, 6, 3), 1),
    "depthwise Conv2d": (lambda: nn.Conv2d(6, 6, 3, groups=6), 2),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(6, 6, 2), 2),
    "Conv3d": (lambda: nn.Conv3d(6, 6, 2), 3),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(6), 1),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(6), 2),
    "InstanceNorm1d": (lambda: nn.InstanceNorm1d(6, affine=True), 1),
    "GroupNorm": (lambda: nn.GroupNorm(2, 6), 2),
}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_on_transposed_tokens_exports(name, batch, tmp_path):
    make, dimensions = LAYERS[name]

    def on_tokens(layer, x):
        return layer(x.movedim(-1, 1)).movedim(1, -1).reshape(-1, 6).tanh_()

    x = torch.randn(batch, *(4, 5, 3)[:dimensions], 6)
    assert_reproduced(Applying(on_tokens, make()), x, tmp_path)


def test_a_view_that_eager_mode_allows_after_batch_norm_exports(tmp_path):
    model = Applying(lambda norm, x: norm(x.mT).view(3, -1), nn.BatchNorm1d(6))
    assert_reproduced(model, torch.randn(3, 5, 6), tmp_path)


@torch.library.custom_op("graph_tests::by_columns", mutates_args=())
def by_columns(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


by_columns.register_fake(lambda x: x.new_empty(x.shape))


@pytest.mark.filterwarnings("ignore:no FLOP rule")
def test_a_kernel_with_another_layout_than_the_traced_one_changes_no_result(tmp_path):
    def windows(_, x):
        return by_columns(x).contiguous().as_strided((5, 4), (2, 1))

    model, x = Applying(windows, None), torch.randn(3, 4)
    [record] = export_graphs(model, x, directory=tmp_path)
    [found] = graph.load(record.path, libraries=["graph_tests"])(x)
    assert torch.equal(found, model(x))


CONVERSIONS = {
    "to a tensor": lambda layer, x: layer.to(x),
    "to a device": lambda layer, x: layer.to(x.device),
    "float": lambda layer, x: layer.float().cpu(),
    "type": lambda layer, x: layer[0].type(x.dtype) and layer,
    "data": lambda layer, x: setattr(layer[0].bias, "data", layer[0].bias.data.to(x)) or layer,
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_conversion_that_changes_nothing_exports(name, tmp_path):
    layers = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))
    model = Applying(lambda layer, x: CONVERSIONS[name](layer, x)(x), layers)
    assert_reproduced(model, torch.randn(4, 3), tmp_path)
    assert not any("_apply" in vars(module) for module in model.modules())


def test_a_conversion_of_an_rnn_keeps_its_flat_weights(tmp_path):
    model = Applying(lambda rnn, x: rnn.to(x)(x), nn.RNN(3, 2))
    assert_reproduced(model, torch.randn(1, 2, 3), tmp_path)


def test_a_conversion_that_changes_a_parameter_is_refused(tmp_path):
    model = Applying(lambda layer, x: layer.double()(x.double()), nn.Linear(3, 3))
    with pytest.raises(ValueError, match=r"converts Linear\.weight"):
        export_graphs(model, torch.ones(1, 3), directory=tmp_path)
    assert model.layer.weight.dtype == torch.float32


def test_float32_experts_export_with_their_gradients(tmp_path):
    def experts(weights, x):
        ends = torch.tensor([4, 4, 12], dtype=torch.int32)
        hidden = F.grouped_mm(x, weights[0], offs=ends).relu()
        return F.grouped_mm(hidden, weights[1].mT, offs=ends)

    weights = nn.ParameterList([torch.randn(3, 8, 12), torch.randn(3, 4, 12)])
    assert_reproduced(Applying(experts, weights), torch.randn(12, 8), tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_shape_function_of_grouped_mm_pads_rows_as_the_kernel_does(dtype):
    pair = torch.ones(2, 3, 8, dtype=dtype), torch.ones(2, 5, 8, dtype=dtype).mT
    found = call_on_meta(torch.ops.aten._grouped_mm.default, [x.to("meta") for x in pair], {})
    expected = F.grouped_mm(*pair)
    assert (found.shape, found.stride()) == (expected.shape, expected.stride())


TABLES = {}


def in_a_dict(rows):
    if rows not in TABLES:
        TABLES[rows] = torch.linspace(0, 1, rows * 3).view(rows, 3)
    return TABLES[rows]


@functools.cache
def in_a_cache(rows):
    return torch.linspace(1, 2, rows * 3).view(rows, 3)


def fill_caches(are_filled):
    TABLES.clear()
    in_a_cache.cache_clear()
    if are_filled:
        in_a_dict(40), in_a_cache(40)


@pytest.mark.parametrize("filled_later", [False, True])
@pytest.mark.parametrize("filled_at_export", [False, True])
def test_cached_constants_are_found_whatever_the_caches_hold(
    filled_at_export, filled_later, tmp_path
):
    def shifted(norm, x):
        return norm(x.add_(1)) * in_a_dict(40) + in_a_cache(40)

    model, x = Applying(shifted, nn.BatchNorm1d(3)), torch.randn(40, 3)
    fill_caches(filled_at_export)
    forward = graph.load(export_graphs(model, x, directory=tmp_path)[1].path)
    assert len(TABLES) == in_a_cache.cache_info().currsize == filled_at_export

    fill_caches(filled_later)
    inputs = forward.inputs_from(model, x.clone())
    assert model.layer.num_batches_tracked == 0
    torch.testing.assert_close(forward(*inputs)[0], model(x))


def test_a_long_literal_and_a_closure_are_inputs_and_a_changed_one_is_refused(tmp_path):
    scale = torch.randn(100)
    model = Applying(lambda _, x: x * scale + torch.tensor([0.125] * 100), None)
    [record] = export_graphs(model, x := torch.randn(100), directory=tmp_path)
    infer = graph.load(record.path)
    assert "0.125" not in record.path.read_text()
    torch.testing.assert_close(infer(*infer.inputs_from(model, x))[0], model(x))
    scale += 1
    with pytest.raises(ValueError, match=r"\(constant \w{16}\) is not in the model"):
        infer.inputs_from(model, x)


PYRAMID = {
    "num_encoder_blocks": 2,
    "depths": [1, 1],
    "sr_ratios": [2, 1],
    "hidden_sizes": [8, 16],
    "patch_sizes": [7, 3],
    "strides": [4, 2],
    "num_attention_heads": [1, 2],
    "mlp_ratios": [2, 2],
}
PUBLIC = {
    "Segformer": (PYRAMID, lambda: torch.randn(2, 3, 32, 32)),
    "PvtV2": (PYRAMID, lambda: torch.randn(2, 3, 32, 32)),
    "Cvt": (
        {"embed_dim": [8, 16], "num_heads": [1, 2], "depth": [1, 2], "cls_token": [False, True]},
        lambda: torch.randn(2, 3, 32, 32),
    ),
    "PatchTST": (
        {"num_input_channels": 2, "patch_length": 4, "d_model": 8, "num_hidden_layers": 1},
        lambda: torch.randn(2, 32, 2),
    ),
    "Mixtral": (
        {
            "vocab_size": 32,
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        },
        lambda: torch.randint(32, (2, 6)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_models_of_transformers_export(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    settings, example = PUBLIC[name]
    config = getattr(transformers, f"{name}Config")(**settings)
    assert_reproduced(getattr(transformers, f"{name}Model")(config), example(), tmp_path)
