"""bench/suite.py as a user calls it, with stand-ins for `snell` and `llama-bench`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = Path(__file__).parents[2] / "bench/suite.py"

SNELL = """#!/bin/sh
case "$*" in
  devices*) echo '[{"name": "cpu", "usable": true, "description": "<b>A</b>, 3 threads"},
                   {"name": "cuda:0", "usable": '${GPU:-false}', "description": "B"}]';;
  *"${BREAK:-nothing}"*) echo "snell: out of memory" >&2; exit 1;;
  *) echo '{"decode_samples": ['${DECODE:-100,95,105}'], "prefill_samples": [400, 400]}';;
esac
"""
LLAMA_BENCH = """#!/bin/sh
echo '[{"build_commit": "abc", "backends": "CPU", "samples_ts": ['${PEER:-50,50}']}]'
"""


@pytest.fixture
def suite(tmp_path):
    for name, text in (("snell", SNELL), ("llama-bench", LLAMA_BENCH)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "a.gguf").touch()

    def call(*words, out="run.json", **variables):
        extra = [] if "--compare" in words else ["--snell", "./snell", "--out", out]
        # -S hides all but the standard library.
        command = [sys.executable, "-S", SUITE, *words, *extra]
        variables = {"PATH": str(tmp_path)} | variables
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return call


def read(folder):
    return json.loads((folder / "run.json").read_text()), (folder / "run.html").read_text()


def test_it_runs_what_the_machine_can_and_says_why_not_the_rest(suite, tmp_path):
    assert suite().returncode == 0
    run, page = read(tmp_path)
    assert run["format"] == 1
    assert run["hardware"] == {"cpu": "<b>A</b>, 3 threads", "threads used": "3"}
    assert len(run["measurements"]) == page.count("<rect") == 3 * 2 * 2
    first = run["measurements"][0]
    assert (first["row"], first["samples"]) == ("cpu smollm2 bf16: decode", [100, 95, 105])
    assert "--threads 3" in first["command"]
    assert run["skipped"]["gpu llama-3-8b fp8"] == "there is no usable GPU"


def test_a_pattern_selects_rows_and_a_failure_spares_the_others(suite, tmp_path):
    assert suite("fp4|kernels", "--search", "0", GPU="true", BREAK="mxfp4").returncode == 1
    run, page = read(tmp_path)
    rows = [each["row"] for each in run["measurements"]]
    assert rows == ["gpu llama-3-8b nvfp4: decode", "gpu llama-3-8b nvfp4: prefill"]
    assert run["skipped"] == {"gpu kernels": "Python lacks torch, snell"}
    assert "out of memory" in run["failed"]["gpu llama-3-8b mxfp4"]
    assert "out of memory" in page


def test_the_peer_gets_the_same_file_and_threads_and_names_stay_text(suite, tmp_path):
    name = "<script>\"'&.gguf"
    (tmp_path / name).touch()
    assert suite("gguf", "--gguf", name, "--search", "0").returncode == 0
    run, page = read(tmp_path)
    peer = run["measurements"][-1]
    assert peer["runner"] == "llama.cpp, unknown instruction set"
    assert "<script>" in peer["command"] and "-t 3" in peer["command"]
    assert "<b>2.00×</b>" in page and "&lt;script&gt;&quot;&#x27;&amp;" in page
    assert "<script" not in page and "<b>A" not in page


@pytest.mark.parametrize(
    ("change", "status", "line"),
    [
        ({"DECODE": "93,93"}, 0, "same       cpu gguf a: decode (Snell"),
        ({"DECODE": "85,85"}, 1, "REGRESSION cpu gguf a: decode (Snell"),
        ({"DECODE": "70,85,100"}, 0, "same       cpu gguf a: decode (Snell"),
        ({"DECODE": "130,130"}, 0, "faster     cpu gguf a: decode (Snell"),
        ({"PEER": "20,20"}, 0, "slower     cpu gguf a: decode (llama.cpp"),
        ({"BREAK": "gguf"}, 1, "REGRESSION cpu gguf a failed"),
    ],
)
def test_only_a_loss_beyond_the_spread_is_a_regression(suite, change, status, line):
    suite("gguf", "--gguf", "a.gguf", out="old.json")
    suite("gguf", "--gguf", "a.gguf", out="new.json", **change)
    done = suite("--compare", "old.json", "new.json")
    assert done.returncode == status
    assert line in done.stdout


def test_a_longer_time_is_the_worse_one(suite, tmp_path):
    suite("q8_0")
    run, _ = read(tmp_path)
    for name, time in (("quick.json", 10), ("slow.json", 12)):
        run["measurements"] = [{"row": "a", "runner": "Snell", "unit": "µs", "samples": [time]}]
        (tmp_path / name).write_text(json.dumps(run))
    assert suite("--compare", "quick.json", "slow.json").returncode == 1
    assert suite("--compare", "slow.json", "quick.json").returncode == 0
    assert "in common" in suite("--compare", "run.json", "quick.json").stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["gpu"], "there is no usable GPU"),
        (["("], "no regular expression"),
        (["--gguf", "none.gguf"], "none.gguf: is not a file"),
        (["--compare", "a.gguf", "a.gguf"], "a.gguf: is not a run of the suite"),
        (["--compare", "later.json", "later.json"], "later.json: has format 2"),
    ],
)
def test_a_wrong_call_is_refused_with_its_cause(suite, tmp_path, words, cause):
    (tmp_path / "later.json").write_text('{"format": 2}')
    done = suite(*words)
    assert done.returncode == 2
    assert cause in done.stderr
