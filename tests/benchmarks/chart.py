"""The chart of docs/performance.md, drawn from that page's own tables."""

import matplotlib as mpl
from matplotlib.figure import Figure

OURS, THEIRS = "#0969da", "#8c959f"
DETECTOR = "yolo11n_416_int8"


def first_table(markdown):
    """Its rows by their first cell, each as its other cells by their heading."""
    block = next(block for block in markdown.strip().split("\n\n") if block.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines())
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def bars(axes, title, values):
    colours = [OURS if name.startswith("tensord") else THEIRS for name in values]
    lengths = [float(value.rstrip("%")) for value in values.values()]
    axes.bar_label(axes.barh(list(values), lengths, color=colours), list(values.values()), padding=3)
    axes.set_title(title, loc="left", fontsize=10)
    axes.invert_yaxis()
    axes.set_xticks([])
    axes.margins(x=0.25)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(sections, path):
    theirs, ours, *_ = first_table(sections["cameras"]).values()
    cameras = {"OpenCV\nand LiteRT": theirs, "tensord": ours}
    run = first_table(sections["native"])[DETECTOR]
    runtimes = {
        "LiteRT": run["XNNPACK or ONNX Runtime"],
        "OpenVINO": run["OpenVINO"],
        "tensord": run["native"],
    }

    figure = Figure(figsize=(10, 2.2), layout="constrained")
    figure.suptitle("YOLO11n on four 720p cameras (less is better)", x=0.01, ha="left", fontweight="bold")
    cpu, memory, detector = figure.subplots(1, 3)
    bars(cpu, "CPU, of one core", {name: row["CPU"] for name, row in cameras.items()})
    bars(memory, "Memory, MB", {name: row["MB"] for name, row in cameras.items()})
    bars(detector, "One run of the detector, ms", runtimes)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensord"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
