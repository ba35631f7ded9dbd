"""Draws benchmark results as the share of the hardware's limit that each side reaches."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

SIDES = {"ours": ("torchops", "#d95f02"), "compile": ("torch.compile", "#7570b3"), "eager": ("eager", "#aaaaaa")}


def draw(results: dict[str, Any], path: Path) -> None:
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
