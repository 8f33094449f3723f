"""Fine-tunes a chat model on SQuAD, and measures its answers and its WikiText perplexity before and after.

    python benchmarks/finetune.py MODEL --data DIR --out DIR [--recipe chat] [key=value ...]

The data folder holds squad/train-v1.1-part.json.gz, squad/dev-v1.1.json.gz and wikitext-2/wiki.test.tokens.gz.
SQuAD's two splits share no article. Runs and scores are kept in --out, so that the untuned model is scored once;
use a new folder after changing the recipe or the code.
It exits with 1 unless F1 rises, and perplexity rises by under 5%.
"""

from __future__ import annotations

import argparse
import gzip
import hashlib
import json
import math
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from mtnlg_data.bert.metrics import squad_metrics
from mtnlg_eval.tasks.publishers import squad
from mtnlg_serve import LLM

Item = dict[str, Any]
WINDOWS, WINDOW = 16, 512  # WikiText's sample.
ANSWER_TOKENS = 32


def spaced(items: list[Item], count: int) -> list[Item]:
    return items[:: max(1, len(items) // count)][:count]


def question(item: Item) -> Item:
    """The instruction tells the untuned model the form of answer that scores."""
    text = f"{item['context']}\n\nAnswer with a few words from the passage. {item['question']}"
    return {"role": "user", "content": text}


def measure(model: str | Path, items: list[Item], text: str) -> dict[str, list[Any]]:
    """Each question's answer and scores, and each window's loss per token."""
    with LLM(model, dtype="fp32", cache_tokens=4096) as llm:
        (ids,) = llm.tokenize([text], add_special=False).token_ids
        windows = [ids[len(ids) // WINDOWS * index :][: WINDOW + 1] for index in range(WINDOWS)]
        losses = [-llm.score(window[:1], [window[1:]])[0].logprob / WINDOW for window in windows]
        answers = [llm.chat([question(item)], temperature=0, max_tokens=ANSWER_TOKENS)[0].content for item in items]
    scores = [squad_metrics(answer, item["answers"]["text"]) for answer, item in zip(answers, items, strict=True)]
    return {name: [100 * score[name] for score in scores] for name in scores[0]} | {"loss": losses, "answers": answers}


def mean_and_error(values: list[float]) -> str:
    return f"{fmean(values):.1f} ± {stdev(values) / len(values) ** 0.5:.1f}"


def report(before: dict[str, list[Any]], after: dict[str, list[Any]]) -> bool:
    """Prints the scores and their paired changes, and says whether the run is good enough."""
    changes = {
        name: [new - old for old, new in zip(before[name], after[name], strict=True)]
        for name in ("exact_match", "f1", "loss")
    }
    for name in ("exact_match", "f1"):
        old, new, change = (mean_and_error(scores[name]) for scores in (before, after, changes))
        print(f"{name}: {old} before, {new} after, a change of {change}")
    first, last = (math.exp(fmean(scores["loss"])) for scores in (before, after))
    rise, error = last / first - 1, last / first * stdev(changes["loss"]) / WINDOWS**0.5
    print(f"perplexity: {first:.2f} before, {last:.2f} after, a change of {rise:+.1%} ± {error:.1%}")
    return fmean(changes["f1"]) > 0 and rise < 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("keys", nargs="*", metavar="key=value", help="passed to mtnlg-train")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the chats, the runs and their scores")
    parser.add_argument("--recipe", default="chat")
    parser.add_argument("--train", type=int, default=200, help="questions to train on")
    parser.add_argument("--test", type=int, default=150, help="held-out questions, at least 2")
    arguments = parser.parse_intermixed_args()
    model, data, out = arguments.model, arguments.data, arguments.out
    trained = spaced(squad(data / "squad/train-v1.1-part.json.gz"), arguments.train)
    held_out = spaced(squad(data / "squad/dev-v1.1.json.gz"), arguments.test)
    text = gzip.decompress((data / "wikitext-2/wiki.test.tokens.gz").read_bytes()).decode()

    def path_for(kind: str, *settings: object) -> Path:
        return out / f"{kind}-{hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]}"

    def scores(weights: str | Path) -> Any:
        path = path_for("scores", str(weights), held_out).with_suffix(".json")
        if not path.exists():
            path.write_text(json.dumps(measure(weights, held_out, text)))
        return json.loads(path.read_text())

    out.mkdir(parents=True, exist_ok=True)
    chats = path_for("chats", trained).with_suffix(".jsonl")
    replies = ([question(item), {"role": "assistant", "content": item["answers"]["text"][0]}] for item in trained)
    chats.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in replies))
    command = [arguments.recipe, f"model={model}", f"data={chats}", *arguments.keys]
    run = path_for("run", command)
    subprocess.run([sys.executable, "-m", "mtnlg_train", *command, "--out", run], check=True)
    sys.exit(int(not report(scores(model), scores(run))))


if __name__ == "__main__":
    main()
