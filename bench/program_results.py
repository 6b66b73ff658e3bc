"""What is recorded of each program, its file, and the distribution over many."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from results import BenchError

MODES = ("f32", "tf32", "bf16")
SLOW = 0.8
WORST_SHOWN = 10


@dataclass(frozen=True)
class Case:
    file: str
    mode: str


@dataclass
class Outcome:
    file: str
    mode: str
    device: str
    #: Of one call, and of the first call, by runner.
    seconds: dict[str, float] = field(default_factory=dict)
    first_call_seconds: dict[str, float] = field(default_factory=dict)
    #: Why Snell has no time.
    failure: str = ""
    #: Why there is nothing to compare: eager cannot run it, or no compiler would get it.
    skipped: str = ""
    #: Why the only peer is eager.
    inductor_failure: str = ""

    @property
    def speed(self) -> float:
        """Snell's, against the faster of its peers."""
        peers = [seconds for runner, seconds in self.seconds.items() if runner != "snell"]
        return min(peers) / self.seconds["snell"]

    def __str__(self) -> str:
        name = "/".join(Path(self.file).parts[-2:])
        if reason := self.failure or self.skipped:
            return f"{'failed' if self.failure else 'skipped':>7}  {name}: {reason}"
        times = ", ".join(f"{runner} {1e3 * each:.4g} ms" for runner, each in self.seconds.items())
        without = f"; without Inductor: {self.inductor_failure}" if self.inductor_failure else ""
        return f"{self.speed:6.2f}×  {name}: {times}{without}"


def append(path: Path, outcome: Outcome) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(asdict(outcome)) + "\n")


def load(path: Path) -> list[Outcome]:
    outcomes = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            outcomes.append(Outcome(**json.loads(line)))
            str(outcomes[-1])
        except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise BenchError(f"{path}:{number}: it is not a program's result: {error}") from error
    return outcomes


def _first_calls(outcomes: list[Outcome]) -> str:
    calls = [each.first_call_seconds for each in outcomes]
    own = [each["snell"] for each in calls]
    text = f"first calls: median {statistics.median(own):.1f} s, longest {max(own):.1f} s"
    if ratios := [each["snell"] / each["inductor"] for each in calls if "inductor" in each]:
        text += f", geometric mean {statistics.geometric_mean(ratios):.2f}× Inductor's"
    return text


def distribution(outcomes: list[Outcome]) -> Iterator[str]:
    """Lines of text. A failure has no speed to average, but counts as slow."""
    for mode in MODES:
        cases = [each for each in outcomes if each.mode == mode]
        if not cases:
            continue
        failed = [each for each in cases if each.failure]
        skipped = [each for each in cases if each.skipped]
        timed = sorted((each for each in cases if each.seconds), key=lambda each: each.speed)
        devices = ", ".join(sorted({each.device for each in cases}))
        counts = f"{len(timed)} timed, {len(failed)} failed, {len(skipped)} skipped"
        yield f"\n{mode} on {devices}: {counts}"
        speeds = [each.speed for each in timed]
        if timed:
            mean, median = statistics.geometric_mean(speeds), statistics.median(speeds)
            yield f"speed against the faster peer: geometric mean {mean:.2f}×, median {median:.2f}×"
        if counted := len(timed) + len(failed):
            slow = len(failed) + sum(speed < SLOW for speed in speeds)
            yield f"failed or under {SLOW}×: {slow} of {counted} ({slow / counted:.0%})"
        if timed:
            yield _first_calls(timed)
        yield from map(str, [*failed, *timed[:WORST_SHOWN], *skipped])
