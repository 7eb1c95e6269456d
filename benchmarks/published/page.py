"""The manual's tables, from the results."""

import math
import re
import statistics
from pathlib import Path
from typing import Any

from published.rows import ROWS

Result = dict[str, Any]
PUBLISHED_FEATURES = 800_000
_TABLES = re.compile(r"(<!-- generated -->\n\n).*(<!-- end -->)", re.DOTALL)


def tables(results: list[Result]) -> str:
    lines = []
    for size in sorted({result["train"] for result in results} | {1280, 50_000}):
        header = f"| {size:,} training images | Test accuracy, % | Leave-one-out | Published | Test images | Time |"
        lines += [header, "|---" * 6 + "|"]
        for name, row in ROWS.items():
            runs = [result for result in results if (result["row"], result["train"]) == (name, size)]
            published = row.published.get(size, "")
            for setting in sorted({(run["test"], run["features"] or 0) for run in runs}):
                same = [run for run in runs if (run["test"], run["features"] or 0) == setting]
                lines.append(_line(row.title, published, same))
            if published and not runs:
                lines.append(f"| {row.title} | Not run | | {published} | | |")
        lines.append("")
    return "\n".join(lines)


def _line(title: str, published: str, draws: list[Result]) -> str:
    """The standard error is that of all the draws' different test images or, if it is larger, from their spread."""
    accuracies, test = [draw["accuracy"] for draw in draws], draws[0]["test"]
    mean = statistics.fmean(accuracies)
    split = draws[0].get("test_split", 10_000)
    different = split * (1 - (1 - test / split) ** len(draws))  # on average
    spread = statistics.stdev(accuracies) / math.sqrt(len(draws)) if len(draws) > 1 else 0
    error = max(math.sqrt(mean * (1 - mean) / different), spread)
    details = [title, *dict.fromkeys(draw["detail"] for draw in draws if draw["detail"])]
    tested = f"{test:,}" + (f", in {len(draws)} draws" if len(draws) > 1 else "")
    timed = [draw["seconds"] for draw in draws if draw["seconds"] is not None]  # not all runs are timed
    seconds = statistics.fmean(timed or [0])
    time = "" if not timed else f"{seconds / 60:.0f} min" if seconds >= 60 else f"{seconds:.0f} s"
    accuracy = f"{100 * mean:.1f} ± {100 * error:.1f}"
    left_out = [draw.get("leave_one_out") for draw in draws]
    training = "" if None in left_out else f"{100 * statistics.fmean(left_out):.1f}"
    return f"| {', '.join(details)} | {accuracy} | {training} | {published} | {tested} | {time} |"


def with_tables(page: Path, results: list[Result]) -> str:
    return _TABLES.sub(lambda match: match[1] + tables(results) + "\n" + match[2], page.read_text(encoding="utf-8"))


def plot_curves(results: list[Result], path: Path) -> None:
    """The small networks' accuracy on all images, against their features."""
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "widelimit"})
    figure, axes = pyplot.subplots(figsize=(6, 3.5), layout="constrained")
    ticks = {PUBLISHED_FEATURES}
    for name, row in ROWS.items():
        runs = [run for run in results if (run["row"], run["train"], run["seed"]) == (name, 50_000, 0)]
        if row.method == "small" and runs:
            features, accuracies = zip(*sorted((run["features"], 100 * run["accuracy"]) for run in runs), strict=True)
            (line,) = axes.semilogx(features, accuracies, "o-", label=f"pyramid({row.depth})")
            published = float(row.published[50_000])
            axes.axhline(published, color=line.get_color(), linestyle=":")
            axes.plot(PUBLISHED_FEATURES, published, "*", color=line.get_color(), markersize=12, label="Published")
            ticks.update(features)
    axes.minorticks_off()
    axes.set_xticks(sorted(ticks), [f"{tick:,}" for tick in sorted(ticks)])
    axes.set(xlabel="Features", ylabel="Test accuracy, %")
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
