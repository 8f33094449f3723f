"""Checks that a pretrained decoder gives transformers' greedy tokens. Each model runs in a process of its own."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

PROMPTS = ("The capital of France is", "def fibonacci(n):", "Water boils at 100 degrees, 日本語 aside, and")
CHAT = [{"role": "user", "content": "Name the three primary colours."}]


def ours(args):
    """The ids of each prompt and of its reply."""
    from mtnlg_serve import LLM

    options = {"max_tokens": args.tokens, "temperature": 0, "repetition_penalty": 1, "ignore_eos": True}
    with LLM(args.model, backend=args.backend, dtype="fp32", tp=args.tp, cache_tokens=2048) as llm:
        replies = [*llm.generate(PROMPTS, **options), *(llm.chat(CHAT, **options) if args.chat else [])]
    return [(list(reply.prompt_token_ids), list(reply.token_ids)) for reply in replies]


def theirs(args, replies):
    """For each reply, transformers' ids for the prompt, and its best token after each start of ours."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    if args.chat:
        prompts.append(tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False))
    found = []
    # If every token is the best after those before it, the whole reply is the greedy one. That takes one pass.
    for prompt, (_, reply) in zip(prompts, replies, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
        found.append((prompt, logits.argmax(1).tolist(), tokenizer.decode(reply)))
    return found


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder or a hub name")
    parser.add_argument("--backend")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=16, help="for each prompt")
    parser.add_argument("--chat", action="store_true", help="also ask a question through the chat template")
    args = parser.parse_args()
    replies, failed = in_own_process(ours, args), False
    for (prompt, reply), (their_prompt, best, text) in zip(replies, in_own_process(theirs, args, replies), strict=True):
        verdict = "other prompt ids" if prompt != their_prompt else "other tokens" if reply != best else "equal"
        failed |= verdict != "equal"
        print(f"{verdict}: {len(prompt)} + {len(reply)} tokens, {text!r}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
