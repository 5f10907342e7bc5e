"""Turns pytest-benchmark's JSON into a table, and with --docs into the tables of the docs."""

import argparse
import json
import math
import re
import shutil
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The rows of the manual, by job: the work, and a part of the name of its baseline.
FUSED, LERP = "clip, fused step", "`_foreach_lerp_`"
BFLOAT16 = "AdamW step, ResNet-50, AVX2, bfloat16 weights"
LLAMA = "`count_flops`, Llama-3-8B with backward on meta, first call"
TRAINED = "MobileNetV2", "EfficientNet-B0", "yolo11n", "ResNet-50", "ViT-Ti"
JOBS = {
    "A whole training step": [
        *((f"whole training step, {name}, 16 x 224 x 224", "plain") for name in TRAINED),
        ("training step without `fuse_for_training_`, ResNet-50, 4 x 112 x 112", FUSED),
        ("CPU overhead under `fuse_for_training_`, ResNet-50", "plain"),
        ("CPU overhead under `fuse_for_training_`, ResNet-50, frozen statistics", "plain"),
    ],
    "A step with clipping and an EMA": [
        ("AdamW step, MobileNetV3-small", FUSED),
        ("AdamW step, ResNet-50", FUSED),
        ("SGD step, ResNet-50", FUSED),
        (f'{BFLOAT16}, `"float32"` moments', FUSED),
        (f'{BFLOAT16}, `"bfloat16"` moments', FUSED),
        (f'{BFLOAT16}, `"packed"` moments', FUSED),
        ("Muon step with float32 products, GPT-2 small", "torch's Muon"),
        ("CPU overhead of 1 AdamW step, ResNet-50", FUSED),
        ("CPU overhead of a Muon step, GPT-2 small", "torch's Muon"),
        ("AdamW step on the torch backend, ResNet-50", FUSED),
    ],
    "An EMA by itself": [
        ("EMA, ResNet-50", LERP),
        ("CPU overhead of `update`, ResNet-50", LERP),
    ],
    "Inference": [
        ("reparameterized mobileone_s0, one image", "unfolded"),
        ("reparameterized mobileone_s0 in ONNX Runtime", "unfolded"),
        ("reparameterized repvgg_a0, one image", "unfolded"),
        ("reparameterized fastvit_t8, one image", "unfolded"),
        ("folded ResNet-50, one image", "unfolded"),
        ("`fuse_model`, ResNet-50", "torch.fx"),
    ],
    "Counts": [
        ("`count_memory`, two layers of Llama-3-8B, first call", "MemTracker"),
        (LLAMA, "FlopCounterMode"),
        ("`count_flops`, ResNet-50, batch 1", "thop"),
    ],
}
WHOLE, STEPS, EMA, INFERENCE, COUNTS = JOBS.values()
HEADLINE = [STEPS[1], STEPS[5], STEPS[6], WHOLE[5], EMA[0], COUNTS[1]]


def verdict(ratio, must, aim):
    if must is None:
        return ""
    goal = f"{must:g}x" + (f", aim {aim:g}x" if aim else "")
    return goal if ratio >= must else f"**missed** {goal}"


def rounded(value, digits):
    value = float(f"{value:.{digits}g}")
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(value)), 0)}f}"


def rows(results, digits=3):
    runs = Counter()
    for result in results["benchmarks"]:
        info = result["extra_info"]
        ours, work = info.get("seconds", result["stats"]["median"]), info["work"]
        runs[work] += 1
        for position, (baseline, theirs) in enumerate(info["baselines"].items()):
            yield {
                "Work": work + f" (run {runs[work]})" * (runs[work] > 1),
                "ms": rounded(1e3 * ours, digits),
                "GB/s": f"{info['moved'] / ours / 1e9:.0f}" if info["moved"] else "",
                "Baseline": baseline,
                "Baseline ms": rounded(1e3 * theirs, digits),
                "Speed-up": f"a share of {ours / theirs:.1%}"
                if info.get("share")
                else f"{rounded(theirs / ours, digits)}x",
                "Target": verdict(theirs / ours, info["must"], info["aim"]) * (position == 0),
                "less_memory": info.get("less_memory"),
            }


def setting(results):
    machine, setup = results["machine_info"], results["machine_info"]["torchfast"]
    isa = setup["isa"].upper().replace("AVX512", "AVX-512")
    return (
        f"{setup.get('gpu') or machine['cpu']['brand_raw']}, {setup['threads']} threads, "
        f"{isa}, torch {setup['torch']}, Python {machine['python_version']}. "
        f"`Tensor.copy_` moves {setup['copy'] / 1e9:.0f} GB/s there."
    )


def table(body, columns):
    rule = ["---" if name in ("Work", "Baseline", "Target") else "---:" for name in columns]
    lines = [columns, rule, *([row[name] for name in columns] for row in body)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def markdown(results):
    body = list(rows(results))
    return f"{setting(results)}\n\n{table(body, list(body[0])[:-1])}"


def found(results, wanted):
    every = list(rows(results, digits=2))
    return [
        next(
            row
            for row in every
            if row["Work"].partition(" (run")[0] == work and name in row["Baseline"]
        )
        for work, name in wanted
    ]


def chosen(results, wanted):
    body = [row | {"Work": row["Work"].partition(" (run")[0]} for row in found(results, wanted)]
    return table(body, ["Work", "ms", "Baseline", "Speed-up"])


def fill(page, text, mark="results"):
    between = re.compile(rf"(?<=<!-- {mark} -->\n).*(?=<!-- /{mark} -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: text + "\n", page.read_text()))


def chart(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    trained, folded = found(results, WHOLE[:5]), found(results, [INFERENCE[0], INFERENCE[4]])
    speeds = [[float(row["Speed-up"][:-1]) for row in each] for each in (trained, folded)]
    panels = (
        ("Training: times less peak memory", TRAINED, [row["less_memory"] for row in trained]),
        ("Training: times faster", TRAINED, speeds[0]),
        ("Inference: times faster", ("MobileOne-S0", "ResNet-50"), speeds[1]),
    )
    figure = Figure(figsize=(10, 3.1), layout="constrained")
    for axes, (title, names, gains) in zip(figure.subplots(1, 3), panels, strict=True):
        bars = axes.barh(names, gains, color="#2a7ab9", height=0.65)
        axes.bar_label(bars, [f"{rounded(gain, 2)}x" for gain in gains], padding=3)
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set(xlim=(0, 1.25 * max(gains)), ylim=(len(TRAINED) - 0.5, -0.5), xticks=[1])
        axes.set_title(title, fontsize=11, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(
        "Against plain PyTorch in eager mode and float32. Training: a whole step with clipping, "
        "AdamW and an EMA, on 16 images of 224 x 224.\nInference: one image, after fuse_model. "
        + setting(results).partition(" `")[0],
        fontsize=9,
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "torchfast"}):
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="the first one describes the machine")
    parser.add_argument("--docs", action="store_true")
    options = parser.parse_args()
    results, *others = (json.loads(path.read_text()) for path in options.results)
    results["benchmarks"] += [result for other in others for result in other["benchmarks"]]
    print(text := markdown(results))
    if options.docs:
        jobs = (f"## {job}\n\n{chosen(results, wanted)}" for job, wanted in JOBS.items())
        fill(ROOT / "docs/performance.md", "\n\n".join([setting(results), *jobs]))
        fill(
            ROOT / "README.md",
            f"{chosen(results, HEADLINE)}\n\n{setting(results).partition(' `')[0]}",
        )
        fill(ROOT / "benchmarks/README.md", text)
        chart(results, ROOT / "docs/gains.svg")
        if shutil.which("nvcc"):
            import machine_code

            fill(ROOT / "benchmarks/README.md", machine_code.table(), "machine code")


if __name__ == "__main__":
    main()
