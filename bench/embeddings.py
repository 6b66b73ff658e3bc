"""Times `snell embed` beside sentence-transformers on texts of mixed length, and compares results.

    pip install sentence-transformers
    python bench/embeddings.py [MODEL...] [--threads 1] [--device cuda]

Both sides tokenize and compute in f32. Loading and compiling are not timed. The texts are runs of
words from the Apache licence, whose counts are log-normal with a median of 30.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
# transformers imports a package called kernels, which the script beside this one would hide.
sys.path.remove(str(ROOT / "bench"))

from sentence_transformers import CrossEncoder, SentenceTransformer  # noqa: E402
from transformers import AutoConfig  # noqa: E402

SNELL = str(ROOT / "build/snell")
MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
QUERY = "May I sell copies of the work?"


def mixed_texts(count: int) -> list[str]:
    words = (ROOT / "LICENSE-APACHE").read_text().split()
    dice = random.Random(0)
    texts = []
    for _ in range(count):
        length = min(max(round(dice.lognormvariate(3.4, 0.9)), 1), 400)
        start = dice.randrange(len(words) - length)
        texts.append(" ".join(words[start : start + length]))
    return texts


def run_snell(model: str, texts: list[str], reranks: bool, options: argparse.Namespace) -> Any:
    command = [SNELL, "embed", model, "--dtype", "f32", "--device", options.device]
    command += ["--threads", str(options.threads), *(["--query", QUERY] if reranks else [])]
    done = subprocess.run(command, input="\n".join(texts), capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def compare(model: str, texts: list[str], options: argparse.Namespace) -> str:
    """A row of the table, from the fastest of each side's rounds."""
    architectures = AutoConfig.from_pretrained(model).architectures or []
    reranks = any(name.endswith("ForSequenceClassification") for name in architectures)
    peer = (CrossEncoder if reranks else SentenceTransformer)(model, device=options.device).float()
    run_peer = peer.predict if reranks else peer.encode
    inputs = [(QUERY, text) for text in texts] if reranks else texts
    run_peer(inputs[:8])
    ours, theirs = [], []
    for _ in range(options.rounds):
        result = run_snell(model, texts, reranks, options)
        ours.append(result["seconds"])
        start = time.perf_counter()
        expected = torch.tensor(run_peer(inputs, batch_size=options.batch_size)).double()
        theirs.append(time.perf_counter() - start)

    if reranks:
        error = max(abs(row["score"] - expected[row["index"]]) for row in result["ranking"])
        agreement = f"scores within {error:.0e}"
    else:
        vectors = torch.tensor(result["embeddings"], dtype=torch.float64)
        agreement = f"1 - cosine ≤ {1 - torch.cosine_similarity(vectors, expected).min():.0e}"
    rates = f"{len(texts) / min(ours):.1f} | {len(texts) / min(theirs):.1f}"
    speed = min(theirs) / min(ours)
    return f"| {model.split('/')[-1]} | {result['tokens']} | {rates} | {speed:.2f}x | {agreement} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="sentence-transformers' own")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    texts = mixed_texts(options.texts)
    print("| model | tokens | Snell, texts/s | sentence-transformers | speed | agreement |")
    print("|---|---|---|---|---|---|")
    for model in options.models:
        print(compare(model, texts, options), flush=True)


if __name__ == "__main__":
    main()
