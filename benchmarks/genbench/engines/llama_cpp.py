"""llama.cpp through its C API, since the `Llama` class cannot batch sequences."""

import llama_cpp as llama
import numpy as np

from genbench.convert import converted
from genbench.engines import Engine
from genbench.workloads import WORKLOADS

BATCH_TOKENS = 2048  # llama.cpp's default, which it runs in micro-batches of 512.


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
        # Every sequence of a context reserves the same length, so one context for all workloads would waste gigabytes.
        many = WORKLOADS["batch"]
        self.contexts = {
            1: self._context(1, 1024, threads, flash_attention),
            many.requests: self._context(many.requests, many.prompt_tokens + many.new_tokens, threads, flash_attention),
        }

    def _context(self, sequences: int, length: int, threads: int, flash_attention: bool) -> llama.llama_context_p:
        params = llama.llama_context_default_params()
        params.n_seq_max, params.n_ctx, params.n_batch = sequences, sequences * length, BATCH_TOKENS
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = (
            llama.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash_attention else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        context = llama.llama_init_from_model(self.model, params)
        if not context:
            raise RuntimeError("llama.cpp could not create a context")
        return context

    def _decode(self, sequences: list[list[int]], start: int, all_logits: bool = False) -> np.ndarray:
        """Logits after the last token of each sequence, or after every token. Position 0 empties the cache."""
        context, batch = self.contexts[len(sequences)], self.batch
        if sum(map(len, sequences)) > BATCH_TOKENS:
            raise ValueError(f"more than {BATCH_TOKENS} tokens in one step")
        if start == 0:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
        row = 0
        for sequence, tokens in enumerate(sequences):
            for offset, token in enumerate(tokens):
                batch.token[row], batch.pos[row] = token, start + offset
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = all_logits or offset == len(tokens) - 1
                row += 1
        batch.n_tokens = row
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        shape = (row if all_logits else len(sequences), self.vocabulary_size)
        return np.ctypeslib.as_array(llama.llama_get_logits(context), shape)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        steps = [self._decode(prompts, 0).argmax(axis=1)]
        for position in range(len(prompts[0]), len(prompts[0]) + new_tokens - 1):
            steps.append(self._decode(steps[-1][:, None].tolist(), position).argmax(axis=1))
        return np.stack(steps, axis=1).tolist()

    def log_probabilities(self, tokens: list[int]) -> list[float]:
        logits = self._decode([tokens], 0, all_logits=True)[:-1]
        shifted = logits - logits.max(axis=1, keepdims=True)
        return (shifted[np.arange(len(shifted)), tokens[1:]] - np.log(np.exp(shifted).sum(axis=1))).tolist()
