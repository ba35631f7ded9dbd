"""How sure a speed-up is, given how much the times vary."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

_CONFIDENCE = 0.99


def spread(stock: Sequence[float], ours: Sequence[float]) -> tuple[float, float] | None:
    """The least and the greatest speed-up that the times support, or None without two of each.

    This is the Mann-Whitney confidence interval. Up to five times a side, it runs between the extreme ratios.
    """
    m, n = len(stock), len(ours)
    if min(m, n) < 2:
        return None
    ratios = sorted(a / b for a in stock for b in ours)
    deviations = statistics.NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
    outliers = max(math.floor(m * n / 2 - deviations * math.sqrt(m * n * (m + n + 1) / 12)), 0)
    return ratios[outliers], ratios[-1 - outliers]


def describe_speedup(speedup: float, bounds: tuple[float, float] | None, any_rerouted: bool) -> str:
    """It is called a gain or a loss only if it can be put down to torchops."""
    ratio = f"{speedup:.2f}x"
    within = "" if bounds is None else " (spread {:.2f}x to {:.2f}x)".format(*bounds)
    if not any_rerouted:
        return f"no gain: no call was rerouted, so the measured {ratio} is noise or the switch's own cost{within}"
    if bounds is None:
        return f"{ratio}, with no spread to judge it by"
    kind = "gain" if speedup >= 1 else "loss"
    if bounds[0] <= 1 <= bounds[1]:
        return f"no clear {kind}: {ratio} is within the noise{within}"
    return f"a {kind}: {ratio} as fast as stock{within}"
