"""Turns pytest-benchmark's JSON into a table, and with --docs into the tables of the docs."""

import argparse
import json
import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The rows of the manual, by job: the work, and a part of the name of its peer.
FUSED, USUAL, LERP = "clip, fused step", "default AdamW", "`_foreach_lerp_`"
BFLOAT16 = "AdamW step, ResNet-50, AVX2, bfloat16 weights"
LLAMA = "`count_flops`, Llama-3-8B with backward on meta, first call"
JOBS = {
    "Training a conv net": [
        *(
            (f"`fuse_for_training_`, {name}, 16 x 224 x 224", "plain")
            for name in ("yolo11n", "MobileNetV2", "ResNet-50")
        ),
        ("host time under `fuse_for_training_`, ResNet-50", "plain"),
        ("host time under `fuse_for_training_`, ResNet-50, frozen statistics", "plain"),
    ],
    "A step with clipping and an EMA": [
        ("AdamW step, MobileNetV3-small", FUSED),
        ("AdamW step, ResNet-50", FUSED),
        ("AdamW step, ResNet-50", USUAL),
        ("SGD step, ResNet-50", FUSED),
        (f'{BFLOAT16}, `"float32"` moments', FUSED),
        (f'{BFLOAT16}, `"bfloat16"` moments', FUSED),
        (f'{BFLOAT16}, `"packed"` moments', FUSED),
        ('AdamW step, 25M bfloat16 weights, `"packed"` moments', "bitsandbytes"),
        ("Muon step with float32 products, GPT-2 small", "torch's Muon"),
        ("host time of 1 AdamW step, ResNet-50", FUSED),
        ("host time of a Muon step, GPT-2 small", "torch's Muon"),
        ("AdamW step on the torch backend, ResNet-50", FUSED),
        ("whole training step, ResNet-50, 4 x 112 x 112", FUSED),
    ],
    "An EMA by itself": [
        ("EMA, ResNet-50", LERP),
        ("EMA, ResNet-50", "timm"),
        ("host time of `update`, ResNet-50", LERP),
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
        ("`count_memory`, Llama-3-8B, first call", "MemTracker"),
        (LLAMA, "FlopCounterMode"),
        ("`count_flops`, ResNet-50, batch 1", "thop"),
    ],
}
_, STEPS, _, INFERENCE, COUNTS = JOBS.values()
HEADLINE = [*STEPS[1:3], STEPS[6], INFERENCE[0], *COUNTS[:2]]


def verdict(ratio, must, aim):
    if must is None:
        return ""
    goal = f"{must:g}x" + (f", aim {aim:g}x" if aim else "")
    return goal if ratio >= must else f"**missed** {goal}"


def milliseconds(seconds):
    return f"{1e3 * seconds:.3g}" if seconds < 1 else f"{1e3 * seconds:,.0f}"


def rows(results):
    for result in results["benchmarks"]:
        info = result["extra_info"]
        ours = info.get("seconds", result["stats"]["median"])
        for position, (peer, theirs) in enumerate(info["peers"].items()):
            yield {
                "Work": info["work"],
                "ms": milliseconds(ours),
                "GB/s": f"{info['moved'] / ours / 1e9:.0f}" if info["moved"] else "",
                "Peer": peer,
                "Peer ms": milliseconds(theirs),
                "Speed-up": f"a share of {ours / theirs:.1%}"
                if info.get("share")
                else f"{theirs / ours:,.2f}x",
                "Target": verdict(theirs / ours, info["must"], info["aim"]) * (position == 0),
            }


def setting(results):
    machine, setup = results["machine_info"], results["machine_info"]["torchfast"]
    return (
        f"{setup.get('gpu') or machine['cpu']['brand_raw']}, {setup['threads']} threads, "
        f"{setup['isa']}, torch {setup['torch']}, Python {machine['python_version']}. "
        f"`Tensor.copy_` moves {setup['copy'] / 1e9:.0f} GB/s there."
    )


def table(body, columns):
    rule = ["---" if name in ("Work", "Peer", "Target") else "---:" for name in columns]
    lines = [columns, rule, *([row[name] for name in columns] for row in body)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def markdown(results):
    body = list(rows(results))
    return f"{setting(results)}\n\n{table(body, list(body[0]))}"


def chosen(results, wanted):
    body = [
        next(row for row in rows(results) if row["Work"] == work and peer in row["Peer"])
        for work, peer in wanted
    ]
    return table(body, ["Work", "ms", "Peer", "Speed-up"])


def fill(page, text, mark="results"):
    between = re.compile(rf"(?<=<!-- {mark} -->\n).*(?=<!-- /{mark} -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: text + "\n", page.read_text()))


def chart(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    targets = [row for row in rows(results) if row["Target"]][::-1]
    ratios = [float(row["Speed-up"][:-1].replace(",", "")) for row in targets]
    labels = [f"{row['Work']}  vs  {row['Peer']}".replace("`", "") for row in targets]
    figure = Figure(figsize=(12, 0.3 * len(targets) + 0.8), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7ab9" if ratio >= 1 else "#c4622d" for ratio in ratios]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [row["Speed-up"] for row in targets], padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="speed-up over the peer")
    axes.set_xlim(min(*ratios, 1) / 4, 8 * max(ratios))
    axes.spines[["top", "right"]].set_visible(False)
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
        fill(ROOT / "README.md", chosen(results, HEADLINE))
        fill(ROOT / "benchmarks/README.md", text)
        chart(results, ROOT / "benchmarks/speed.svg")
        if shutil.which("nvcc"):
            import machine_code

            fill(ROOT / "benchmarks/README.md", machine_code.table(), "machine code")


if __name__ == "__main__":
    main()
