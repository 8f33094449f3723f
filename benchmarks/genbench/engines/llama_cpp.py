"""llama.cpp through its C API, since the `Llama` class cannot batch sequences."""

import llama_cpp as llama
import numpy as np

from genbench.convert import converted
from genbench.engines import Engine
from genbench.workloads import ALL_WORKLOADS

BATCH_TOKENS = 2048  # llama.cpp's default, which it runs in micro-batches of 512.
LEAST_CONTEXT = 1024


class Adapter(Engine):
    def __init__(self, model: str, threads: int, file: str, flash_attention: bool) -> None:
        llama.llama_backend_init()
        params = llama.llama_model_default_params()
        params.load_mode = llama.LLAMA_LOAD_MODE_NONE  # A mapped file may be paged out while the others run.
        self.model = llama.llama_model_load_from_file(bytes(converted(model, file)), params)
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {file}")
        self.vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
        self._threads, self._flash_attention = threads, flash_attention
        self._contexts: dict[tuple[int, int], llama.llama_context_p] = {}
        self._cached_prompts: list[list[int]] = []

    def reserve(self, requests: int, tokens: int) -> None:
        # Every sequence of a context reserves the same length, so one context for all workloads would waste gigabytes.
        lengths = [each.context for each in ALL_WORKLOADS.values() if each.requests == requests]
        length = min((each for each in lengths if each >= tokens), default=tokens)
        size = requests, max(length, LEAST_CONTEXT // requests)
        if size not in self._contexts:
            self._contexts[size] = self._new_context(*size)
        self.context = self._contexts[size]

    def _new_context(self, sequences: int, length: int) -> llama.llama_context_p:
        params = llama.llama_context_default_params()
        params.n_seq_max, params.n_ctx, params.n_batch = sequences, sequences * length, BATCH_TOKENS
        params.n_threads = params.n_threads_batch = self._threads
        params.flash_attn_type = (
            llama.LLAMA_FLASH_ATTN_TYPE_ENABLED if self._flash_attention else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        context = llama.llama_init_from_model(self.model, params)
        if not context:
            raise RuntimeError("llama.cpp could not create a context")
        return context

    def _feed(self, sequences: list[list[int]], start: int, all_logits: bool = False) -> np.ndarray:
        """Logits after the last token of each sequence, or after every token. Position 0 empties the cache."""
        batch, row = self.batch, 0
        if start == 0:
            llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        for sequence, tokens in enumerate(sequences):
            for offset, token in enumerate(tokens):
                batch.token[row], batch.pos[row] = token, start + offset
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = all_logits or offset == len(tokens) - 1
                row += 1
        batch.n_tokens = row
        if status := llama.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        shape = (row if all_logits else len(sequences), self.vocabulary_size)
        return np.ctypeslib.as_array(llama.llama_get_logits(self.context), shape)

    def _prefill(self, prompts: list[list[int]]) -> list[int]:
        width = BATCH_TOKENS // len(prompts)
        for start in range(0, len(prompts[0]), width):
            logits = self._feed([prompt[start : start + width] for prompt in prompts], start)
        return logits.argmax(axis=1).tolist()

    def _continue(self, tokens: list[int], start: int, steps: int) -> list[list[int]]:
        """Each token, and what follows it."""
        columns = [tokens]
        for position in range(start, start + steps):
            columns.append(self._feed([[token] for token in columns[-1]], position).argmax(axis=1).tolist())
        return [list(row) for row in zip(*columns, strict=True)]

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        self.reserve(len(prompts), len(prompts[0]) + new_tokens)
        return self._continue(self._prefill(prompts), len(prompts[0]), new_tokens - 1)

    def decode(self, prompts: list[list[int]], tokens: list[int], steps: int) -> list[list[int]]:
        self.reserve(len(prompts), len(prompts[0]) + 1 + steps)
        memory = llama.llama_get_memory(self.context)
        if prompts != self._cached_prompts:
            self._prefill(prompts[:1])
            for sequence in range(1, len(prompts)):
                llama.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
            self._cached_prompts = prompts
        for sequence in range(len(prompts)):
            llama.llama_memory_seq_rm(memory, sequence, len(prompts[0]), -1)
        return [row[1:] for row in self._continue(tokens, len(prompts[0]), steps)]

    def log_probabilities(self, tokens: list[int]) -> list[float]:
        self.reserve(1, len(tokens))
        values: list[float] = []
        for start in range(0, len(tokens), BATCH_TOKENS):
            targets = tokens[start + 1 : start + 1 + BATCH_TOKENS]
            logits = self._feed([tokens[start : start + BATCH_TOKENS]], start, all_logits=True)[: len(targets)]
            shifted = logits - logits.max(axis=1, keepdims=True)
            values += (shifted[np.arange(len(targets)), targets] - np.log(np.exp(shifted).sum(axis=1))).tolist()
        return values
