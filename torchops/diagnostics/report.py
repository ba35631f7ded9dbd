"""What `compare` found: its fields, its file format and its text."""

from __future__ import annotations

import json
import os
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from torchops.diagnostics.measure import table
from torchops.diagnostics.spread import describe_speedup, spread
from torchops.diagnostics.tally import PROGRAM
from torchops.ops.declaration import OPERATORS

FORMAT_VERSION = 3
# A GPU that is idle for more of the step than this is waiting for the host.
_IDLE_SHARE = 0.2
# A difference that rounding seldom explains.
_BEYOND_ROUNDING = 1e-3


@dataclass(frozen=True)
class Row:
    """One operator at one shape. Times are of one call, with its backward if it has one.

    A difference is the largest between two elements, over the largest magnitude on stock's side. The measured
    fields are None for a call that stayed with stock, for one in a compiled graph, and for one that was taken whole
    under `torch.func`. `made_by` is "backward" for a call within a backward pass, "Inductor" for a library call of
    compiled code, and otherwise "program".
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
    made_by: str = PROGRAM


def _number(value: float | None, scale: float = 1, form: str = ".1e") -> str:
    return "-" if value is None else format(value * scale, form)


@dataclass(frozen=True)
class Report:
    """What `compare` found. Printing it gives the verdict, and then a row for each rerouted operator and shape.

    A field that an older saved report lacks has its default.

    Attributes:
        device: The GPU's name, or "the CPU".
        torch_version: The torch that ran both sides.
        rows: The calls that were judged, with an entry for each operator and shape.
        stock_seconds: The median time of the step with stock PyTorch.
        torchops_seconds: The same under the switch.
        stock_peak_bytes: The most memory that the step held with stock PyTorch, beyond what was held before it.
        torchops_peak_bytes: The same under the switch.
        difference: The norm of the differences in all that the step returns, over the norm of stock's results. In
            format 1 it is the largest of any one tensor's, measured as a row's is.
        worst_tensor: The tensor that adds most to `difference`, as a path into the step's result.
        worst_difference: That tensor's difference, over its own norm.
        stock_difference: The difference between two runs of stock.
        covered_share: The share of stock's time in kernels that is spent in operators which the switch can take.
        uncovered: The largest other operators, with their shares.
        gpu_busy_share: The share of stock's step for which the GPU is busy, or None on the CPU.
        compiled: Whether the step calls compiled code.
        stock_times: Each of the times of which `stock_seconds` is the median.
        torchops_times: The same for `torchops_seconds`.
        unchecked: Why no answer was checked, if `difference` is None.
        changed_weights: The number of tensors that the step both differentiates and changes.

    Example:
        >>> import tempfile
        >>> x = torch.randn(64, 8, requires_grad=True)
        >>> report = torchops.compare(torch.amax, x, quiet=True)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     report.save(f"{folder}/report.json")
        ...     torchops.Report.load(f"{folder}/report.json") == report
        True
    """

    device: str
    torch_version: str
    rows: tuple[Row, ...]
    stock_seconds: float
    torchops_seconds: float
    stock_peak_bytes: int
    torchops_peak_bytes: int
    difference: float | None
    worst_tensor: str | None = None
    worst_difference: float | None = None
    stock_difference: float | None = None
    covered_share: float | None = None
    uncovered: tuple[tuple[str, float], ...] = ()
    gpu_busy_share: float | None = None
    compiled: bool = False
    stock_times: tuple[float, ...] = ()
    torchops_times: tuple[float, ...] = ()
    unchecked: str | None = None
    changed_weights: int = 0

    @property
    def speedup(self) -> float:
        """Stock's median time over that of torchops. It is a gain only if all of `spread` lies above 1."""
        return self.stock_seconds / self.torchops_seconds

    @property
    def spread(self) -> tuple[float, float] | None:
        """The least and the greatest speed-up that the times support, or None without two times of each side."""
        return spread(self.stock_times, self.torchops_times)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report to a file, as JSON."""
        Path(path).write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Reads a report that this release or any earlier one saved. Any other file raises ValueError."""
        try:
            fields = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not a report, because it is not JSON: {error}") from None
        version = fields.pop("format_version", None) if isinstance(fields, dict) else None
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"{path} is not a report of format 1 to {FORMAT_VERSION}: its version is {version}")
        try:
            fields |= {name: tuple(fields.get(name, ())) for name in ("stock_times", "torchops_times")}
            rows = tuple(Row(**row) for row in fields["rows"])
            return cls(**{**fields, "rows": rows, "uncovered": tuple(map(tuple, fields.get("uncovered", ())))})
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} does not have the fields of a report of format {version}: {error}") from None

    def _verdict(self) -> list[str]:
        lines = [
            describe_speedup(self.speedup, self.spread, any(row.rerouted for row in self.rows)),
            f"on {self.device} the {'compiled ' if self.compiled else ''}step takes "
            f"{self.stock_seconds * 1e3:.2f} ms with stock and {self.torchops_seconds * 1e3:.2f} ms with torchops",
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
        if self.changed_weights:
            lines.append(
                f"the step changes its own weights: compare put {self.changed_weights} of them back before each run, "
                "and has left them as the first run made them; it does not put back an optimizer's state"
            )
        return lines

    def _answers(self) -> list[str]:
        if self.difference is None:
            why = self.unchecked or "the step returns no tensors"
            return [f"no answer was checked, because {why}: return the loss and the gradients to have them compared"]
        difference = f"relative difference in what the step returns: {_number(self.difference)}"
        if self.stock_difference is not None:
            difference += f" (between two runs of stock: {_number(self.stock_difference)})"
        if self.worst_tensor is not None:
            difference += f"; most of all in {self.worst_tensor}, which differs by {_number(self.worst_difference)}"
        lines = [difference]
        if (self.stock_difference or 0) > _BEYOND_ROUNDING:
            return [
                *lines,
                "two runs of stock disagree, so that says little about torchops: the step may keep its old gradients, "
                "draw a new batch, or change some other state of its own",
            ]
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
            if not row.rerouted and row.made_by == PROGRAM:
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
                row.operator if row.made_by == PROGRAM else f"{row.operator} ({row.made_by})",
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
        return "\n".join([*self._verdict(), *self._answers(), "", rerouted, *self._left_with_stock()])
