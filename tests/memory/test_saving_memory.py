"""The count beside what saves memory, and of models whose sizes depend on values."""

import warnings
from functools import partial

import pytest
import torch
from allocator import steady_peak
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import offload_wrapper

import torchfast
from torchfast import count_memory, largest_batch
from torchfast.dry_run import on_cpu

pytestmark = pytest.mark.filterwarnings("error:something outside the model")


def layers(kind=nn.Linear, width=512, **options):
    return nn.Sequential(*(kind(width, width, bias=False, **options) for _ in range(4)))


def counted_and_real(make, make_optimizers, make_batch, accumulate=1, loss=torch.sum):
    def make_step():
        model, batch = make(), make_batch()
        optimizers = make_optimizers(model)

        def step():
            model.zero_grad()
            for _ in range(accumulate):
                loss(model(*batch)).backward()
            for optimizer in optimizers:
                optimizer.step()

        return step

    options = {"optimizer": make_optimizers(model := make()), "accumulate": accumulate}
    return count_memory(model, make_batch(), loss=loss, **options), steady_peak(make_step)


def sgd(model):
    return [torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-6)]


def rows(count=2, dtype=torch.float32):
    return lambda: (torch.randn(count, 512, dtype=dtype),)


def test_float32_gradients_of_bfloat16_weights():
    def make():
        for parameter in (model := layers(dtype=torch.bfloat16)).parameters():
            parameter.grad_dtype = torch.float32
        return model

    report, real = counted_and_real(make, sgd, rows(dtype=torch.bfloat16), accumulate=2)
    assert report.gradients == 2 * report.weights and report.peak == pytest.approx(real, rel=0.05)


def test_several_optimizers():
    def two(model):
        return [
            torch.optim.AdamW(model[:2].parameters()),
            torchfast.optim.Lion(model[2:].parameters()),
        ]

    report, real = counted_and_real(layers, two, rows())
    assert report.peak == pytest.approx(real, rel=0.02)


def test_torchaos_quantized_weights():
    quantization = pytest.importorskip("torchao.quantization")

    def make_step():
        quantization.quantize_(model := layers(), quantization.Int8WeightOnlyConfig())
        made.append(model)
        return partial(torch.no_grad()(model), torch.randn(256, 512))

    made = []
    real = steady_peak(make_step)
    report = count_memory(made[0], torch.randn(256, 512))
    assert report.weights == pytest.approx(4 * 512 * 512, rel=0.02)
    assert report.peak == pytest.approx(real, rel=0.05)


def test_torchaos_8_bit_state():
    optimizer = pytest.importorskip("torchao.optim").AdamW8bit((model := layers()).parameters())
    report = count_memory(model, torch.randn(2, 512), optimizer=optimizer)
    assert report.optimizer_state == pytest.approx(4 * 2 * 512 * 512 * (1 + 4 / 256), rel=0.01)
    assert not optimizer.state


def test_dynamically_quantized_layers():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = torch.ao.quantization.quantize_dynamic(layers(), {nn.Linear})
    report = count_memory(model, torch.randn(512, 512))
    assert report.weights == pytest.approx(4 * 512 * 512, rel=0.01)
    assert report.peak - report.weights == pytest.approx(3 * 2**20, rel=0.01)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_layers_of_bitsandbytes_on_meta_count_as_the_loaded_ones_store(bits):
    library = pytest.importorskip("bitsandbytes").nn
    kind = partial(library.Linear8bitLt, has_fp16_weights=False) if bits == 8 else library.LinearNF4

    def make():
        return nn.Sequential(nn.LayerNorm(512), layers(kind).requires_grad_(False))

    with torch.device("meta"):
        empty = make()
    loaded, x = make().to("cpu"), torch.randn(64, 512)
    stored = sum(each.nbytes for each in loaded.state_dict().values())
    reports = [count_memory(each, x, optimizer=sgd(each), device="cpu") for each in (empty, loaded)]
    assert reports[0].weights == pytest.approx(stored, rel=0.02)
    assert reports[0].peak == pytest.approx(reports[1].peak, rel=0.01)
    assert {each.method for each in reports} == {"shapes"} and loaded(x).isfinite().all()


def test_a_count_of_4_bit_inference_on_cuda_does_not_depend_on_this_processor():
    model = layers(pytest.importorskip("bitsandbytes").nn.LinearNF4).to("cpu").eval()
    peaks = set()
    for has_bfloat16 in (False, True):
        for layer in model:
            layer.support_avx512bf16_for_cpu = has_bfloat16
        peaks.add(count_memory(model, torch.randn(1, 512), device="cuda").peak)
        assert all(layer.support_avx512bf16_for_cpu is has_bfloat16 for layer in model)
    assert len(peaks) == 1


def test_what_is_not_followed_is_named():
    model, x = layers(), torch.randn(2, 512)
    assert "Not followed" not in str(count_memory(model, x, optimizer=sgd(model)))
    assert "offloaded" in str(count_memory(offload_wrapper(model), x, optimizer=sgd(model)))
    model[0].weight.register_post_accumulate_grad_hook(pytest.fail)
    assert "gradient hooks" in str(count_memory(model, x, optimizer=sgd(model)))


def test_an_ema_that_is_also_the_teacher_counts_once():
    student = layers()
    teacher = (ema := torchfast.ModelEMA(student)).ema
    report = count_memory(
        lambda x: student(x) - teacher(x), torch.ones(2, 512), optimizer=sgd(student), ema=ema
    )
    assert report.weights + report.averages == 2 * 4 * 2**20


def detector(kind):
    detection = pytest.importorskip("torchvision.models.detection")
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU())
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))
    options = {"min_size": 64, "max_size": 64, "rpn_anchor_generator": anchors}
    return getattr(detection, kind)(backbone, 3, box_batch_size_per_image=32, **options)


def samples(count=2):
    def target():
        mask, box = torch.ones(1, 64, 64, dtype=torch.uint8), torch.tensor([[8.0, 8, 40, 44]])
        return {"boxes": box, "labels": torch.tensor([1]), "masks": mask}

    image = torch.linspace(0, 1, 3 * 64 * 64).view(3, 64, 64)
    return [image.clone() for _ in range(count)], [target() for _ in range(count)]


@pytest.mark.parametrize("kind", ["FasterRCNN", pytest.param("MaskRCNN", marks=pytest.mark.slow)])
def test_a_detector_is_counted_from_a_real_run(kind):
    report, real = counted_and_real(
        partial(detector, kind), sgd, samples, loss=lambda losses: sum(losses.values())
    )
    assert report.method == "real" and report.peak == pytest.approx(real, rel=0.05)


@pytest.mark.slow
def test_largest_batch_takes_lists_of_images_and_a_function_that_makes_keyword_arguments():
    run = {"optimizer": sgd(model := detector("FasterRCNN")), "budget": 2**24}
    named = lambda count: dict(zip(("images", "targets"), samples(count), strict=True))  # noqa: E731
    assert largest_batch(model, samples(), **run) == largest_batch(model, named, **run) > 2


def test_a_real_run_changes_nothing_and_gives_way_to_a_guess_if_it_does_not_fit(monkeypatch):
    class Selecting(nn.BatchNorm1d):
        def forward(self, x):
            self.weight.data.mul_(2)
            return super().forward(x)[x[:, 0] > 1].exp()

    model, x = Selecting(512), torch.randn(1024, 512)
    assert count_memory(model, x, optimizer=sgd(model)).method == "real"
    assert (model.weight == 1).all() and model.weight.grad is None and not model.running_mean.any()
    monkeypatch.setattr(on_cpu, "_RESERVE", 2**60)
    assert count_memory(model, x, optimizer=sgd(model)).method == "guess"


def test_checks_for_finite_values_need_no_guess():
    def checking(x):
        y = x.exp()
        assert torch.isfinite(y).all() and not (y.isnan() | y.isinf()).any()
        return y

    report = count_memory(checking, torch.empty(2**20, device="meta"))
    assert report.method == "shapes" and "all values are finite" in report.notes[0]


def test_a_wrapper_never_steps_its_real_optimizer(process_group):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, x = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300)), torch.randn(4, 300)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    model(x).sum().backward()
    report = count_memory(model, x, optimizer=optimizer)
    assert not optimizer.optim.state and "ZeroRedundancyOptimizer" in str(report)
    assert report.optimizer_state == pytest.approx(2 * report.weights, rel=0.01)


def test_an_optimizer_that_reads_values_makes_no_guess():
    optimizer = torch.optim.Adafactor((model := layers()).parameters())
    assert count_memory(model, torch.ones(2, 512), optimizer=optimizer).method == "shapes"


def test_the_backward_pass_of_gather_scatters_in_place():
    class Gathering(nn.Linear):
        def forward(self, x):
            return (super().forward(x).T * x[0]).gather(1, torch.zeros(8, 1, dtype=torch.long))

    make = partial(Gathering, 512, 512)
    report, real = counted_and_real(make, sgd, lambda: (torch.ones(512, 512),))
    assert report.peak == pytest.approx(real, rel=0.01)
