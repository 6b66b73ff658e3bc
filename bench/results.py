"""What a run of the suite records, its file, and how two runs compare."""

import json
import math
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

FORMAT = 1
HIGHER_IS_BETTER = {"tokens/s": True, "µs": False, "ms": False}
LEAST_CHANGE = 0.02
"""A few samples can agree by chance, so no run counts as steadier than this."""


class BenchError(Exception):
    """Its message is for the user."""


def exit_code(run: Callable[[], int]) -> int:
    """Runs a command, and tells the user of a failure that is theirs to mend."""
    try:
        return run()
    except (BenchError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


@dataclass
class Measurement:
    row: str
    runner: str
    unit: str
    samples: list[float]
    command: str = ""

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (self.row, self.runner, self.command)):
            raise ValueError("a row, a runner and a command must be text")
        if self.unit not in HIGHER_IS_BETTER:
            raise ValueError(f"{self.row}: the unit {self.unit!r} is unknown")
        if not self.samples or not all(0 < sample < math.inf for sample in self.samples):
            raise ValueError(f"{self.row}: the samples must be positive numbers")

    @property
    def ours(self) -> bool:
        return self.runner.startswith("Snell")

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Of four samples or more, the one farthest from the median is left out."""
        near = sorted(self.samples, key=lambda sample: abs(sample - self.median))
        near = near[:-1] if len(near) > 3 else near
        return (max(near) - min(near)) / self.median

    @property
    def speed(self) -> float:
        return self.median if HIGHER_IS_BETTER[self.unit] else 1 / self.median

    def __str__(self) -> str:
        decimals = max(0, 3 - math.floor(math.log10(self.median)))
        return f"{self.median:,.{decimals}f} {self.unit}"


@dataclass
class Run:
    date: str
    commit: str
    hardware: dict[str, str]
    measurements: list[Measurement] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The reasons, by name."""
    failed: dict[str, str] = field(default_factory=dict)


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save_measurements(path: Path, measurements: list[Measurement]) -> None:
    write_atomically(path, json.dumps([asdict(each) for each in measurements]))


def save(path: Path, run: Run) -> None:
    write_atomically(path, json.dumps({"format": FORMAT} | asdict(run), indent=1) + "\n")


def load(path: Path) -> Run:
    try:
        fields = dict(json.loads(path.read_bytes()))
        if (version := fields.pop("format")) != FORMAT:
            raise BenchError(f"{path}: has format {version}, and only {FORMAT} can be read")
        fields["measurements"] = [Measurement(**each) for each in fields["measurements"]]
        fields["failed"] = dict(fields["failed"])
        return Run(**fields)
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise BenchError(f"{path}: is not a run of the suite ({error!r})") from None


def compare(old: Run, new: Run) -> tuple[list[str], int]:
    """A line for each measurement, and the count of regressions. A peer's change is never one."""
    before = {(each.row, each.runner, each.unit): each for each in old.measurements}
    lines = []
    if old.hardware != new.hardware:
        lines.append(f"warning: the hardware differs: {old.hardware} and {new.hardware}")
    regressions = compared = 0
    for now in new.measurements:
        name = f"{now.row} ({now.runner})"
        then = before.pop((now.row, now.runner, now.unit), None)
        if then is None:
            lines.append(f"{'new':11}{name}: {now}")
            continue
        compared += 1
        ratio = now.speed / then.speed
        spread = max(then.spread, now.spread, LEAST_CHANGE)
        verdict = "same"
        if ratio > 1 + spread:
            verdict = "faster"
        elif 1 / ratio > 1 + spread:
            verdict = "REGRESSION" if now.ours else "slower"
        regressions += verdict == "REGRESSION"
        lines.append(
            f"{verdict:11}{name}: {then} → {now}, {ratio:.2f}× with a spread of {spread:.0%}"
            + ("" if then.command == now.command else "; the commands differ")
        )
    lines += [f"{'missing':11}{row} ({runner})" for row, runner, _ in before]
    for name, reason in new.failed.items():
        if name not in old.failed:
            lines.append(f"{'REGRESSION':11}{name} failed: {reason}")
            regressions += 1
    if not compared and not regressions:
        raise BenchError("the two runs have no measurement in common")
    return lines, regressions
