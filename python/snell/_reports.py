"""What the PyTorch backend has made of each graph."""

from dataclasses import dataclass, field

from snell._core import KernelReport, ProgramReport


@dataclass
class Report:
    """One graph from PyTorch. Printing it explains it."""

    #: The names of the ops that were left to PyTorch.
    fallbacks: list[str] = field(default_factory=list)
    _programs: list[ProgramReport] = field(default_factory=list, repr=False)
    #: Snell's own share of the time to compile, without PyTorch's tracing.
    _seconds: float = field(default=0, repr=False)

    @property
    def kernels(self) -> list[KernelReport]:
        return [kernel for program in self._programs for kernel in program.kernels]

    @property
    def scratch_bytes(self) -> int:
        """The most memory that a call borrows for intermediates, at the first call's sizes."""
        return max((program.scratch_bytes for program in self._programs), default=0)

    def __str__(self) -> str:
        parts = [str(program) for program in self._programs] or ["No kernels.\n"]
        if self.fallbacks:
            parts.append(f"Left to PyTorch: {', '.join(self.fallbacks)}\n")
        return "\n".join(parts)


_all: list[Report] = []


def add_report(fallbacks: list[str]) -> Report:
    report = Report(fallbacks)
    _all.append(report)
    return report


def reports() -> list[Report]:
    """One report for each graph that the backend has compiled, oldest first."""
    return list(_all)
