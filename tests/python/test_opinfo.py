"""PyTorch's OpInfo samples, against the backend with fallback off.

Under pytest this is a seeded slice. As a program it runs every op and reports the pass rate:

    PYTHONPATH=python python tests/python/test_opinfo.py --jobs 16 --dtypes float32 int64
"""

import argparse
import multiprocessing
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import snell
import torch
from opinfo import Outcome, Settings, Verdict, judge, names
from snell.aten import TABLE
from support import DEVICE

FAULTS = (Verdict.WRONG, Verdict.CRASHED)
LEAST_RATE = 0.8


def passed(outcomes: dict[str, Outcome]) -> tuple[int, int]:
    """How many ops passed, out of those with a sample that eager PyTorch runs."""
    verdicts = [outcome.verdict for outcome in outcomes.values()]
    return verdicts.count(Verdict.PASSED), len(verdicts) - verdicts.count(Verdict.NO_SAMPLES)


@pytest.mark.parametrize(
    ("dtype", "ops", "settings"),
    [
        (torch.float32, 100, Settings(DEVICE, 2, interpret=True)),
        (torch.float32, 20, Settings(DEVICE, 1, seed=1)),
        (torch.float32, 20, Settings(DEVICE, 1, seed=2, interpret=True, dynamic=True)),
        (torch.float32, 20, Settings(DEVICE, 1, seed=3, interpret=True, backward=True)),
        (torch.bfloat16, 30, Settings(DEVICE, 2, seed=4, interpret=True)),
        (torch.float16, 20, Settings(DEVICE, 2, seed=5, interpret=True)),
        (torch.int64, 30, Settings(DEVICE, 2, seed=6, interpret=True)),
        (torch.uint8, 20, Settings(DEVICE, 2, seed=7, interpret=True)),
        (torch.bool, 20, Settings(DEVICE, 2, seed=8, interpret=True)),
    ],
    ids=["f32", "compiled", "dynamic", "gradients", "bf16", "f16", "i64", "u8", "bool"],
)
def test_most_of_a_slice_passes_and_none_is_wrong(
    dtype: torch.dtype, ops: int, settings: Settings
) -> None:
    if settings.interpret:
        settings = replace(settings, device="cpu")
    chosen = random.Random(settings.seed).sample(names(dtype, settings), ops)
    outcomes = {name: judge(name, dtype, settings) for name in chosen}
    assert {name: each for name, each in outcomes.items() if each.verdict in FAULTS} == {}
    # A slice's rate strays from the whole's, the more the smaller it is.
    count, total = passed(outcomes)
    assert count >= (LEAST_RATE if ops >= 100 else 0.6) * total


def test_a_wrong_value_and_a_missing_op_are_noticed(monkeypatch: pytest.MonkeyPatch) -> None:
    def verdict() -> Verdict:
        return judge("sin", torch.float32, Settings(interpret=True)).verdict

    assert verdict() == Verdict.PASSED
    monkeypatch.setitem(TABLE, torch.ops.aten.sin.default, lambda x: snell.sin(x) * 1.0001)
    assert verdict() == Verdict.WRONG
    monkeypatch.delitem(TABLE, torch.ops.aten.sin.default)
    assert verdict() == Verdict.UNSUPPORTED


def report(dtype: torch.dtype, outcomes: dict[str, Outcome]) -> None:
    count, total = passed(outcomes)
    samples = sum(outcome.samples for outcome in outcomes.values())
    print(
        f"\n{dtype}: {count} of {total} ops pass ({count / max(total, 1):.1%}), {samples} samples"
    )
    for verdict in Verdict:
        those = {name: each for name, each in outcomes.items() if each.verdict == verdict}
        print(f"  {verdict.value}: {len(those)}")
        if verdict == Verdict.PASSED:
            print("   ", *those)
        else:
            for name, outcome in those.items():
                print(f"    {name}: {outcome.detail[:240]}")
    sys.stdout.flush()


class Workers:
    """Processes that are replaced when one dies or is spoilt, so that the other ops are judged."""

    def __init__(self, count: int) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._start = partial(ProcessPoolExecutor, count, spawn, torch.set_num_threads, (1,))
        self._pool = self._start()

    def judge(self, ops: list[str], dtype: torch.dtype, settings: Settings) -> dict[str, Outcome]:
        futures = {name: self._pool.submit(judge, name, dtype, settings) for name in ops}
        lost = [name for name, future in futures.items() if future.exception()]
        outcomes = {name: future.result() for name, future in futures.items() if name not in lost}
        if not lost:
            return outcomes
        self._pool.shutdown()
        self._pool = self._start()
        if len(ops) == 1:
            return {ops[0]: Outcome(Verdict.CRASHED, repr(futures[ops[0]].exception()))}
        # The first that was lost may be the cause, so it goes alone.
        return (
            outcomes | self.judge(lost[:1], dtype, settings) | self.judge(lost[1:], dtype, settings)
        )


def main() -> int:
    parser = argparse.ArgumentParser(description="It runs on $SNELL_TEST_DEVICE, or the CPU.")
    parser.add_argument("ops", nargs="*", help="by default, all")
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--samples", type=int, default=10, help="the most for each op")
    parser.add_argument("--seed", type=int, default=0, help="which samples, where there are more")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--shard", type=int, nargs=2, default=[0, 1], metavar=("INDEX", "COUNT"))
    parser.add_argument("--interpret", action="store_true", help="build no kernels (CPU only)")
    parser.add_argument("--dynamic", action="store_true", help="make every size symbolic")
    parser.add_argument("--backward", action="store_true", help="compare gradients too")
    given = parser.parse_args()
    settings = Settings(
        DEVICE, given.samples, given.seed, given.interpret, given.dynamic, given.backward
    )
    print(f"PyTorch {torch.__version__}, {settings}")
    start, failed = time.monotonic(), False
    workers = Workers(given.jobs)
    for dtype in (getattr(torch, name) for name in given.dtypes):
        chosen = [name for name in names(dtype, settings) if name in (given.ops or [name])]
        outcomes = workers.judge(chosen[given.shard[0] :: given.shard[1]], dtype, settings)
        report(dtype, outcomes)
        count, total = passed(outcomes)
        failed |= any(outcome.verdict in FAULTS for outcome in outcomes.values())
        failed |= dtype == torch.float32 and not given.ops and count < LEAST_RATE * total
    print(f"\n{time.monotonic() - start:.0f} s")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
