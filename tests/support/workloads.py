"""Random requests for the fake back end."""

import numpy as np
from hypothesis import strategies as st

from support.fake_backend import VOCAB, make_request

TEXT = np.random.default_rng(0).integers(VOCAB, size=300).tolist()

prompts = st.builds(
    lambda shared, own: TEXT[:shared] + own,
    st.sampled_from([0, 15, 16, 32, 33]),
    st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=18),
)
generations = st.builds(
    make_request,
    prompts,
    stop_ids=st.sampled_from([(), (3,)]),
    max_tokens=st.sampled_from([0, 1, 2, 20]),
    temperature=st.sampled_from([0.0, 1.0]),
    top_p=st.sampled_from([1.0, 0.7]),
    frequency_penalty=st.sampled_from([0.0, 0.5]),
    min_tokens=st.sampled_from([0, 0, 5]),
    cache_salt=st.sampled_from([None, None, "a"]),
    n=st.integers(1, 3),
    seed=st.integers(0, 9),
    logprobs=st.booleans(),
    top_logprobs=st.sampled_from([0, 2]),
    prompt_logprobs=st.booleans(),
)
scorings = st.builds(
    make_request,
    prompts,
    endings=st.lists(st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=18), min_size=1, max_size=3),
    max_tokens=st.just(0),
)
