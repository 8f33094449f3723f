"""A back end with no model in it, and helpers that drive an engine directly."""

import itertools
import zlib
from collections import defaultdict

import numpy as np
import torch

from mtnlg.parallel.groups import SingleRankGroup
from mtnlg_serve.backends.base import KV_BLOCK_SIZE
from mtnlg_serve.backends.reference.logits import TorchLogits
from mtnlg_serve.engine.engine import Engine
from mtnlg_serve.engine.messages import ALL_CHOICES, Request, SamplingParams
from mtnlg_serve.engine.scheduler import SchedulerConfig

VOCAB = 23
_ids = itertools.count()


def hashed_logits(context):
    """Depends on every token, so that any wrong block shows."""
    return np.random.default_rng(zlib.crc32(bytes(context))).normal(size=VOCAB) * 2


def looping_logits(context):
    """Mostly counts to five, over and over; the rest depends on every token."""
    return hashed_logits(context) / 2 + 4 * (np.arange(VOCAB) == (context[-1] + 1) % 5)


class FakeBackend:
    """Its cache holds the tokens themselves, and it reads each row's context back through the block table."""

    group, ids, description = SingleRankGroup(), range(VOCAB), "fake"
    device, device_group = torch.device("cpu"), group

    def __init__(self, num_blocks, model=hashed_logits, seconds=lambda step: 1.0):
        self.cache = np.full((num_blocks, KV_BLOCK_SIZE), 255)
        self.model, self.seconds = model, seconds
        self.steps, self.elapsed = [], 0.0

    @property
    def tokens_computed(self):
        return sum(len(step.tokens) for step in self.steps)

    def forward(self, step, hidden=None):
        contexts = self.hidden_states(step, hidden)
        values = np.array([self.model(context) for context in contexts], np.float32).reshape(-1, VOCAB)
        return TorchLogits(torch.from_numpy(values), self.ids)

    def hidden_states(self, step, hidden=None):
        """The context of each wanted row, which every stage must find alike in its own cache."""
        self.steps.append(step)
        tokens = np.array(step.tokens)
        if step.pending_tokens:
            tokens[step.pending_tokens.places] = step.pending_tokens.tokens.numpy()
        self.elapsed += self.seconds(step)
        places = [(seq, position) for seq in step.seqs for position in range(seq.start, seq.start + seq.length)]
        for (seq, position), token in zip(places, tokens, strict=True):
            self.cache[seq.block_table[position // KV_BLOCK_SIZE], position % KV_BLOCK_SIZE] = token
        contexts = [
            self.cache[places[row][0].block_table].ravel()[: places[row][1] + 1].tolist() for row in step.logits_indices
        ]
        assert all(255 not in context for context in contexts), "a row reads a slot that was never written"
        assert hidden in (None, contexts)
        return contexts

    def copy_block(self, source, target):
        self.cache[target] = self.cache[source]


def make_engine(num_blocks=64, step_tokens=512, max_sequences=64, prefix_cache=True, speculator=None, backend=None):
    return Engine(
        backend or FakeBackend(num_blocks),
        SchedulerConfig(num_blocks, step_tokens, max_sequences, prefix_cache),
        speculator,
    )


def make_request(prompt, endings=(), stop_ids=(), **options):
    sampling = SamplingParams(**options)
    return Request(
        id=next(_ids),
        prompt=prompt,
        sampling=sampling,
        max_tokens=sampling.max_tokens,
        seed=sampling.seed or 0,
        stop_ids=stop_ids,
        endings=endings,
        score_from=len(prompt) if endings else 1 if sampling.prompt_logprobs else None,
        incremental=True,
    )


def run(engine, requests, each_step=lambda: None):
    """The tokens, logprobs and finish reason of each (request, choice), with an audit of the blocks at every step."""
    results = defaultdict(lambda: {"tokens": [], "logprobs": [], "prompt_logprobs": [], "finish": []})
    shared = defaultdict(list)
    for request in requests:
        engine.add(request)
    while True:
        for output in engine.take_outputs():
            if output.choice == ALL_CHOICES:
                shared[output.request] += output.prompt_logprobs
                continue
            if (output.request, output.choice) not in results:
                results[output.request, output.choice]["prompt_logprobs"] += shared[output.request]
            result = results[output.request, output.choice]
            result["tokens"] += output.tokens
            result["logprobs"] += output.logprobs
            result["prompt_logprobs"] += output.prompt_logprobs
            result["finish"] += [output.finish_reason] if output.finish_reason else []
        engine.scheduler.audit()
        if engine.idle:
            return dict(results)
        engine.step()
        each_step()
