"""`infeed plan --plot`: the sizes, fill against the number of shapes, and where the cells go."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.cli.compare import Comparison, Outcome
from infeed.cli.terminal import printable
from infeed.planning.plan import EmptyPlan

try:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter, StrMethodFormatter
except ImportError:
    raise ImportError("--plot needs matplotlib: pip install 'infeed[plot]'.") from None

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")
_SHAPE_COUNTS = (1, 2, 4, 8, 16, 32)
_MOST_DIMS = 3
# Okabe and Ito's colours, which readers with colour blindness can tell apart.
_POLICIES = {"Fixed": "#666666", "Dynamic": "#009E73", "Buckets": "#D55E00", "Pack": "#CC79A7"}
_MARKERS = {"Fixed": "s", "Dynamic": "^", "Buckets": "o", "Pack": "D"}
_CELLS = {"real": "#0072B2", "padding": "#E69F00", "filler": "#BBBBBB", "lost": "#000000"}
_STYLE = {
    "text.parse_math": False,  # Names of files and fields are text, whatever dollar signs they hold.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "legend.frameon": False,
}


def check_target(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"--plot takes a file whose name ends in {', '.join(_FORMATS)}; got {path}.")
    if not path.parent.is_dir():
        raise ValueError(f"--plot cannot write {path}: there is no folder {path.parent}.")


def draw(path: Path, comparison: Comparison) -> None:
    subject, outcomes = comparison.subject, comparison.outcomes
    shown, curve = list(outcomes), {}
    with suppress(EmptyPlan):
        if not comparison.options.compares:
            shown.insert(0, comparison.outcome(comparison.baseline()))
    for count in sorted({*_SHAPE_COUNTS, comparison.options.buckets or 1}):
        with suppress(ValueError):  # Buckets rounds lengths up, so it may not fit where the chosen policy does.
            curve[count] = comparison.outcome(comparison.buckets(count)).report.fill
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(14, 4.4), dpi=110, layout="constrained")
        figure.suptitle(f"{_label(subject.name, 100)}: {len(subject.sizes):,} examples")
        dims = subject.dims[:_MOST_DIMS]
        grid = figure.add_gridspec(len(dims), 3, wspace=0.05)
        for index, dim in enumerate(dims):
            _draw_sizes(figure.add_subplot(grid[index, 0]), subject.sizes[:, index], index, dim, outcomes)
        _draw_fill(figure.add_subplot(grid[:, 1]), curve, shown)
        _draw_cells(figure.add_subplot(grid[:, 2]), shown)
        figure.savefig(path)


def _label(text: str, longest: int) -> str:
    text = printable(text)
    return text if len(text) <= longest else f"...{text[-longest:]}"


def _plain_log_axis(axes: Any) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _draw_sizes(axes: Any, sizes: Ints, index: int, dim: str, outcomes: list[Outcome]) -> None:
    least, most = int(sizes.min()), int(sizes.max())
    edges: Array
    if heavy_tailed := most > 8 * max(8, np.median(sizes)):
        sizes, edges = np.maximum(sizes, 1), np.unique(np.geomspace(max(1, least), most + 1, 50).round())
        _plain_log_axis(axes)
    else:
        width = 1 + (most - least) // 64
        edges = np.arange(most, least - width - 1, -width)[::-1] + 0.5
    axes.stairs(np.histogram(sizes, edges)[0], edges, fill=True, color=_CELLS["real"], alpha=0.8)
    for outcome in outcomes:
        if outcome.policy.fixed_shapes:
            lengths = sorted({shape[1 + index] for shape in outcome.shapes})
            label, style = ("Pack length", "--") if outcome.policy.packs else ("Buckets boundaries", "-")
            lines = {"colors": _POLICIES[outcome.name], "linestyles": style, "linewidths": 1.2, "label": label}
            axes.vlines(lengths, 0, 1, transform=axes.get_xaxis_transform(), **lines)
    axes.set(xlabel=_label(dim, 40) + " (log scale)" * bool(heavy_tailed), ylabel="Examples")
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    if index == 0:
        axes.set_title("Sizes", pad=24)
        if axes.get_legend_handles_labels()[0]:
            _legend_above(axes)


def _legend_above(axes: Any) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0, columnspacing=1.2, handlelength=1.5)


def _draw_fill(axes: Any, curve: dict[int, float], outcomes: list[Outcome]) -> None:
    _plain_log_axis(axes)
    axes.plot(list(curve), list(curve.values()), ".-", color=_POLICIES["Buckets"], linewidth=1.2)
    for outcome in outcomes:
        point = outcome.report.shapes, outcome.report.fill, _MARKERS[outcome.name]
        axes.plot(*point, color=_POLICIES[outcome.name], markersize=8, label=outcome.name, clip_on=False)
    if not any(outcome.name == "Buckets" for outcome in outcomes):
        axes.plot([], [], ".-", color=_POLICIES["Buckets"], label="Buckets")
    axes.set(xlabel="Shapes (log scale)", ylabel="Fill", ylim=(0, 1.04), xlim=(0.8, None))
    axes.set_title("Fill against the number of shapes", pad=24)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", alpha=0.3)
    _legend_above(axes)


def _draw_cells(axes: Any, outcomes: list[Outcome]) -> None:
    reports = [outcome.report for outcome in outcomes]
    cells = np.array(
        [[r.real_cells, r.padding_cells, r.filler_cells, r.dropped_cells + r.truncated_cells] for r in reports]
    )
    names = [outcome.name for outcome in outcomes]
    for (kind, colour), widths, ends in zip(_CELLS.items(), cells.T, cells.cumsum(axis=1).T, strict=True):
        bars = axes.barh(names, widths, left=ends - widths, color=colour, height=0.6, label=kind)
    axes.bar_label(bars, [f"{report.fill:.1%} fill" for report in reports], padding=4)
    axes.set(xlabel="Cells in an epoch", xlim=(0, 1.3 * max(1, cells.sum(axis=1).max())))
    axes.set_title("Where the cells go", pad=24)
    axes.invert_yaxis()
    axes.locator_params(axis="x", nbins=5)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _legend_above(axes)
