"""The chart of docs/performance.md, drawn from that page's own tables."""

import matplotlib as mpl
from matplotlib.figure import Figure

OURS, THEIRS = "#0969da", "#8c959f"


def rows(markdown):
    lines = [line.strip("| ").split(" | ") for line in markdown.splitlines() if line.startswith("|")]
    return lines[2:]


def bars(axes, title, values):
    colours = [OURS if name.startswith("tensord") else THEIRS for name in values]
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), padding=3)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.invert_yaxis()
    axes.set_xticks([])
    axes.margins(x=0.15)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(empty_run, pipelines, path):
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    bars(
        left,
        "An empty run, µs (less is better)",
        {row[0]: float(row[1]) for row in rows(empty_run) if "idle" not in row[0]},
    )
    bars(
        right,
        "Four 1080p cameras, frames/s",
        {row[1]: float(row[2]) for row in rows(pipelines) if row[0] == "4"},
    )
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensord"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
