"""What the PyTorch backend has made of each graph."""

from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakMethod

from snell._core import KernelReport, ProgramReport


@dataclass
class Part:
    """One compiled part of a graph. Ops that are left to PyTorch cut a graph into several."""

    report: ProgramReport
    #: It is weak, so that a report does not keep a compiled function's memory.
    measure: "WeakMethod[Callable[[], ProgramReport]]"


@dataclass
class Report:
    """One graph from PyTorch. Printing it explains it."""

    #: The names of the ops that were left to PyTorch.
    fallbacks: list[str] = field(default_factory=list)
    _parts: list[Part] = field(default_factory=list, repr=False)
    #: Snell's own share of the time to compile, without PyTorch's tracing.
    _seconds: float = field(default=0, repr=False)

    @property
    def kernels(self) -> list[KernelReport]:
        return [kernel for part in self._parts for kernel in part.report.kernels]

    @property
    def slowest(self) -> list[KernelReport]:
        """The kernels by their time in one call, the longest first."""
        return sorted(self.kernels, key=lambda kernel: -kernel.total_seconds)

    @property
    def scratch_bytes(self) -> int:
        """The most memory that a call borrows for intermediates, at the first call's sizes."""
        return max((part.report.scratch_bytes for part in self._parts), default=0)

    def measure(self) -> "Report":
        """Times every kernel, unless PyTorch has dropped the graph. Returns this report."""
        for part in self._parts:
            if measure := part.measure():
                part.report = measure()
        return self

    def summary(self, most: int = 20) -> str:
        """A table of the slowest kernels, with the ops, modules and lines that each computes."""
        if most < 0:
            raise ValueError(f"summary: most must be 0 or more, not {most}")
        return self._text([part.report.summary(most) for part in self._parts])

    def __str__(self) -> str:
        return self._text([str(part.report) for part in self._parts])

    def _text(self, parts: list[str]) -> str:
        left = [f"Left to PyTorch: {', '.join(self.fallbacks)}\n"] if self.fallbacks else []
        return "\n".join((parts or ["No kernels.\n"]) + left)


_all: list[Report] = []


def add_report(fallbacks: list[str]) -> Report:
    report = Report(fallbacks)
    _all.append(report)
    return report


def reports(*, measure: bool = False) -> list[Report]:
    """One report for each graph that the backend has compiled, oldest first.

    With `measure`, each one's kernels are timed first.
    """
    return [report.measure() if measure else report for report in list(_all)]
