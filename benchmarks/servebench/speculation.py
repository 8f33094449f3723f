"""What speculative decoding gains on real prompts, and what it costs when draft tokens are rejected."""

import gzip
import json
import random
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from mtnlg.errors import MtnlgError
from mtnlg_serve import LLM
from servebench.timing import compare, plain_llm, timed

ARTICLE_WORDS = 400
NEW_TOKENS = 96


def _real_prompts(args: Namespace) -> dict[str, list[str]]:
    with gzip.open(args.data / "squad" / "dev-v1.1.json.gz") as file:
        paragraphs = [paragraph for article in json.load(file)["data"] for paragraph in article["paragraphs"]]
    with (args.data / "cnn_dailymail" / "test_sample.jsonl").open(encoding="utf-8") as file:
        articles = [" ".join(json.loads(line)["article"].split()[:ARTICLE_WORDS]) for line in file]
    rng = random.Random(0)
    return {
        "SQuAD": [
            f"{each['context']}\n\nAnswer in a full sentence, from the passage: {each['qas'][0]['question']}"
            for each in rng.sample(paragraphs, args.rounds)
        ],
        "CNN/Daily Mail": [f"{text}\n\nSummarize this article." for text in rng.sample(articles, args.rounds)],
    }


def _reply(llm: LLM, prompt: str, max_tokens: int, is_chat: bool) -> list[int]:
    if is_chat:
        return llm.chat([{"role": "user", "content": prompt}], max_tokens=max_tokens, temperature=0)[0].token_ids
    return llm.generate(f"{prompt}\n", max_tokens=max_tokens, temperature=0)[0].token_ids


def _unpredictable(llm: LLM, number: int) -> float:
    """The reply is random among 40 tokens, so an earlier n-gram nearly always matches and is nearly never accepted."""
    bias = dict.fromkeys(range(100, 140), 100.0)
    options = {"temperature": 10, "logit_bias": bias, "seed": number, "ignore_eos": True}
    return timed(llm.generate, [list(bias)[:32]], max_tokens=32, **options)[0]


def _gain(ours: list[float], plain: list[float], prefill: float) -> str:
    each = [theirs / mine for mine, theirs in zip(ours, plain, strict=True)]
    overall = f"{sum(plain) / sum(ours):.2f}x in all ({min(each):.2f} to {max(each):.2f} by prompt)"
    return f"{overall}, {(sum(plain) - prefill) / (sum(ours) - prefill):.2f}x after the first token"


def measure(args: Namespace) -> Iterator[str]:
    prompts, is_chat = _real_prompts(args), "instruct" in args.model.lower()
    settings = {"off": {}, "n-grams": {"speculate": True}}
    if args.draft_model:
        settings["n-grams and draft"] = {"speculate": True, "draft_model": args.draft_model}
    with ExitStack() as stack:
        llms = {name: stack.enter_context(plain_llm(args, **given)) for name, given in settings.items()}
        _reply(llms["off"], "Hello", 2, is_chat)
        for kind, texts in prompts.items():
            whole, prefill, tokens = {name: list[float]() for name in llms}, 0.0, 0
            for number, text in enumerate(texts):
                prefill += timed(_reply, llms["off"], text, 1, is_chat)[0]
                replies = set()
                for name in list(llms)[:: 1 if number % 2 else -1]:
                    seconds, reply = timed(_reply, llms[name], text, NEW_TOKENS, is_chat)
                    whole[name].append(seconds)
                    replies.add(tuple(reply))
                if len(replies) > 1:
                    raise MtnlgError(f"Speculation changed the reply to {kind} prompt {number}.")
                tokens += len(reply)
            for name in list(llms)[1:]:
                yield f"{kind} ({tokens} tokens), {name}: {_gain(whole[name], whole['off'], prefill)}"
        for name in list(llms)[1:]:
            contestants = (partial(_unpredictable, llms[each]) for each in (name, "off"))
            result = compare(3 * args.rounds, *contestants)  # The difference is small beside the noise.
            yield f"unpredictable text, {name}: {result}"
