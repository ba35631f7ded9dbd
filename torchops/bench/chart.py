"""Draws the results of the benchmarks."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from torchops.bench.steps import MODES, gain

SIDES = {"ours": ("torchops", "#d95f02"), "compile": ("torch.compile", "#7570b3"), "eager": ("eager", "#aaaaaa")}
CLOCKS = {"": ("wall time", "#d95f02"), "_gpu": ("the GPU's time alone", "#aaaaaa")}


def draw_models(results: dict[str, Any], path: Path) -> None:
    """Each model's gain from the switch."""
    rows = sorted((row for row in results["rows"] if "eager" in row), key=lambda row: -gain(row, "eager"))
    figure = Figure(figsize=(10, 1.5 + 0.3 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(MODES), sharex=True, sharey=True)
    for axes, mode in zip(panels, MODES, strict=True):
        measured = {place: row for place, row in enumerate(rows) if mode in row}
        for offset, (clock, (label, colour)) in zip((-0.2, 0.2), CLOCKS.items(), strict=True):
            gains = [gain(row, mode, clock) for row in measured.values()]
            places = [place + offset for place in measured]
            axes.barh(places, [g - 1 for g in gains], 0.4, left=1, label=label, color=colour)
            for place, g in zip(places, gains, strict=True):
                axes.text(1.05 * max(g, 1), place, f"{g:.{2 if g < 10 else 0}f}x", va="center", fontsize=7)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set(title=mode, xscale="log", xlabel="speed-up", xmargin=0.12)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=9)
    panels[0].invert_yaxis()
    panels[0].legend(loc="lower right", frameon=False)
    figure.suptitle(f"A step of unmodified models under torchops, on {results['device']}, torch {results['torch']}")
    figure.savefig(path, dpi=110)


def draw_workloads(results: dict[str, Any], path: Path) -> None:
    """The share of the hardware's limit that each side reaches."""
    families: dict[str, list[dict[str, Any]]] = {}
    for row in results["rows"]:
        families.setdefault(row["family"], []).append(row)
    ordered = sorted(families.items(), key=lambda item: -len(item[1]))
    columns = min(3, len(ordered))
    heights = [1 + 0.3 * len(rows) for _, rows in ordered[::columns]]
    figure = Figure(figsize=(4.6 * columns, 0.6 + sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    for number, (family, rows) in enumerate(ordered):
        axes = figure.add_subplot(grid[number])
        for place, (side, (label, colour)) in enumerate(SIDES.items()):
            if any(side in row for row in rows):
                shares = [100 * row["floor"] / row[side] if side in row else 0 for row in rows]
                bars = axes.barh(
                    [i + 0.27 * (place - 1) for i in range(len(rows))], shares, 0.27, label=label, color=colour
                )
                if side == "ours":
                    axes.bar_label(bars, [f"{row['eager'] / row['ours']:.1f}x" for row in rows], padding=2, fontsize=8)
        axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=8)
        axes.set(title=family, xlim=(0, 112), ylim=(len(rows) - 0.4, -0.6), xlabel="% of the hardware's limit")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Forward plus backward on {results['device']}; labels are speed-ups over eager")
    figure.savefig(path, dpi=110)
