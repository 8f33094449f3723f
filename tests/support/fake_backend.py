"""A back end with no model in it, and helpers that drive an engine directly."""

import itertools
import zlib
from collections import defaultdict

import numpy as np
import torch

from mtnlg.model.kv_cache import CacheLayout
from mtnlg.parallel.groups import SingleRankGroup
from mtnlg_serve.backends.base import KV_BLOCK_SIZE, NO_BLOCK
from mtnlg_serve.backends.reference.logits import TorchLogits
from mtnlg_serve.engine.engine import Engine
from mtnlg_serve.engine.messages import ALL_CHOICES, Request, SamplingParams
from mtnlg_serve.engine.scheduler import SchedulerConfig

VOCAB, ONE_GROUP = 23, CacheLayout()
_ids = itertools.count()


def hashed_logits(context):
    """Depends on every token, so that any wrong block shows."""
    return np.random.default_rng(zlib.crc32(bytes(context))).normal(size=VOCAB) * 2


def looping_logits(context):
    """Mostly counts to five, over and over; the rest depends on every token."""
    return hashed_logits(context) / 2 + 4 * (np.arange(VOCAB) == (context[-1] + 1) % 5)


class FakeBackend:
    """Its cache holds the tokens themselves, and it reads each row's context back through the block table.

    Beside each token it notes the layer group, and with `long_above` the kind of key. A long sequence's context is
    given to the model backwards.
    """

    group, ids, description = SingleRankGroup(), range(VOCAB), "fake"
    device, device_group, vocab = torch.device("cpu"), group, VOCAB

    def __init__(self, num_blocks, model=hashed_logits, seconds=lambda step: 1.0, layout=ONE_GROUP, long_above=None):
        self.cache = np.full((num_blocks, KV_BLOCK_SIZE), 255)
        self.model, self.seconds, self.layout, self.long_above = model, seconds, layout, long_above
        self._used_groups = range(layout.groups if layout.window else layout.full_groups)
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
            for group in self._used_groups:
                self.cache[self._slots(seq, group, position, position + 1)] = token + self._mark(seq, group)
        contexts = [self._context(*places[row]) for row in step.logits_indices]
        assert hidden in (None, contexts)
        return contexts

    def _is_long(self, seq):
        return self.long_above is not None and seq.sequence_length > self.long_above

    def _mark(self, seq, group):
        return 256 * (2 * group + self._is_long(seq))

    def _slots(self, seq, group, start, end):
        if end == start + 1:  # The common case, kept quick.
            block = seq.block_table[start // KV_BLOCK_SIZE * self.layout.groups + group]
            assert block != NO_BLOCK
            return [block], start % KV_BLOCK_SIZE
        indices, offsets = np.divmod(np.arange(start, end), KV_BLOCK_SIZE)
        blocks = np.array(seq.block_table[group :: self.layout.groups])[indices]
        assert NO_BLOCK not in blocks, "a row reads a freed block"
        return blocks, offsets

    def _context(self, seq, position):
        layout, context = self.layout, None
        for group in self._used_groups:
            start = 0 if group < layout.full_groups else max(0, position + 1 - layout.window)
            seen = (self.cache[self._slots(seq, group, start, position + 1)] - self._mark(seq, group)).tolist()
            context = context or seen
            assert 0 <= min(seen) <= max(seen) < VOCAB, "a row reads a slot that is unwritten, or of another kind"
            assert seen == context[-len(seen) :]
        return context[::-1] if self._is_long(seq) else context

    def copy_block(self, source, target):
        self.cache[target] = self.cache[source]


def make_engine(num_blocks=64, step_tokens=512, max_sequences=64, prefix_cache=True, speculator=None, backend=None):
    backend = backend or FakeBackend(num_blocks)
    known = {"cache_layout": backend.layout, "long_above": backend.long_above}
    return Engine(backend, SchedulerConfig(num_blocks, step_tokens, max_sequences, prefix_cache, **known), speculator)


def plain_engine(layout=ONE_GROUP, long_above=None):
    """For the model that a fake with this layout is: an engine that frees nothing, and shares no prefix."""
    seen = 0 if layout.full_groups else layout.window
    backend = FakeBackend(256, long_above=long_above)
    whole_context = backend._context

    def context(seq, position):
        found = whole_context(seq, position)
        return found[: seen or None] if backend._is_long(seq) else found[-seen:]

    backend._context = context
    return make_engine(256, prefix_cache=False, backend=backend)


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
