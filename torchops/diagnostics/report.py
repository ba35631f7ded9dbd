"""What `compare` found: its fields, its file format and its text."""

from __future__ import annotations

import json
import os
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from torchops.diagnostics.measure import table
from torchops.ops.declaration import OPERATORS

FORMAT_VERSION = 2
# A GPU that is idle for more of the step than this is waiting for the host.
_IDLE_SHARE = 0.2
# A difference that rounding seldom explains.
_BEYOND_ROUNDING = 1e-3


@dataclass(frozen=True)
class Row:
    """One operator at one shape. Times are of one call, with its backward if it has one.

    A difference is the largest between two elements, over the largest magnitude on stock's side. The measured
    fields are None for a call that stayed with stock, and for one in a compiled graph.
    """

    operator: str
    shapes: str
    calls: int
    rerouted: bool
    reason: str
    route: str = "stock"
    stock_seconds: float | None = None
    torchops_seconds: float | None = None
    result_difference: float | None = None
    gradient_difference: float | None = None


def _number(value: float | None, scale: float = 1, form: str = ".1e") -> str:
    return "-" if value is None else format(value * scale, form)


@dataclass(frozen=True)
class Report:
    """The fields that have defaults are None or empty in a report of format 1.

    `difference` is the norm of the differences in all the tensors that the step returns, over the norm of stock's, and
    None if it returns none. In format 1 it is the largest of any one tensor's, measured as a Row's is.
    """

    device: str
    torch_version: str
    rows: tuple[Row, ...]
    stock_seconds: float
    torchops_seconds: float
    stock_peak_bytes: int
    torchops_peak_bytes: int
    difference: float | None
    worst_tensor: str | None = None  # the one that adds most to `difference`, as a path into the step's result
    worst_difference: float | None = None  # over that tensor's own norm
    stock_difference: float | None = None  # between two runs of stock
    covered_share: float | None = None  # of stock's time in kernels
    uncovered: tuple[tuple[str, float], ...] = ()  # the largest other operators, with their shares
    gpu_busy_share: float | None = None  # of stock's step; None on the CPU
    compiled: bool = False

    @property
    def speedup(self) -> float:
        return self.stock_seconds / self.torchops_seconds

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        try:
            fields = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not a report, because it is not JSON: {error}") from None
        version = fields.pop("format_version", None) if isinstance(fields, dict) else None
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"{path} is not a report of format 1 to {FORMAT_VERSION}: its version is {version}")
        rows = tuple(Row(**row) for row in fields["rows"])
        return cls(**{**fields, "rows": rows, "uncovered": tuple(map(tuple, fields.get("uncovered", ())))})

    def _verdict(self) -> list[str]:
        lines = [
            f"{self.speedup:.2f}x on {self.device}: the {'compiled ' if self.compiled else ''}step takes "
            f"{self.stock_seconds * 1e3:.2f} ms with stock and {self.torchops_seconds * 1e3:.2f} ms with torchops"
        ]
        if self.covered_share is not None:
            clock = "CPU" if self.gpu_busy_share is None else "GPU"
            lines.append(f"torchops covers operators that take {self.covered_share:.0%} of stock's {clock} time")
        if self.uncovered:
            lines.append("the largest others: " + ", ".join(f"{name} {share:.0%}" for name, share in self.uncovered))
        if self.gpu_busy_share is not None:
            limit = "the host is the limit" if self.gpu_busy_share < 1 - _IDLE_SHARE else "the host is not the limit"
            lines.append(f"{limit}: the GPU is busy for {self.gpu_busy_share:.0%} of stock's step")
        lines.append(
            f"peak memory: stock {self.stock_peak_bytes / 2**20:.1f} MiB, "
            f"torchops {self.torchops_peak_bytes / 2**20:.1f} MiB"
        )
        difference = f"relative difference in what the step returns: {_number(self.difference)}"
        if self.stock_difference is not None:
            difference += f" (between two runs of stock: {_number(self.stock_difference)})"
        if self.worst_tensor is not None:
            difference += f"; most of all in {self.worst_tensor}, which differs by {_number(self.worst_difference)}"
        lines.append(difference)
        taken = {row.operator.removeprefix("_").removeprefix("linalg_") for row in self.rows if row.rerouted}
        has_signs = any(operator.family == "vectors" for name, operator in OPERATORS.items() if name in taken)
        if has_signs and (self.difference or 0) > _BEYOND_ROUNDING:
            lines.append(
                "the signs of eigenvectors and singular vectors, or the order of eig's values, may explain that: "
                'leave the family "vectors" out of only= to keep torch\'s'
            )
        return lines

    def _left_with_stock(self) -> list[str]:
        reasons: dict[str, Counter[str]] = {}
        for row in self.rows:
            if not row.rerouted:
                reasons.setdefault(row.reason, Counter())[row.operator] += row.calls
        groups = [
            f"{', '.join(f'{calls} {name}' for name, calls in operators.most_common())} ({reason})"
            for reason, operators in reasons.items()
        ]
        return [f"left with stock: {'; '.join(groups)}"] if groups else []

    def __str__(self) -> str:
        header = ["operator", "shapes", "route", "calls", "stock ms", "torchops ms", "result diff", "grad diff"]
        rows = [
            [
                row.operator,
                row.shapes,
                row.route,
                row.calls,
                _number(row.stock_seconds, 1e3, ".3f"),
                _number(row.torchops_seconds, 1e3, ".3f"),
                _number(row.result_difference),
                _number(row.gradient_difference),
            ]
            for row in self.rows
            if row.rerouted
        ]
        rerouted = table(header, rows, text_columns=3) if rows else "no call was rerouted"
        return "\n".join([*self._verdict(), "", rerouted, *self._left_with_stock()])
