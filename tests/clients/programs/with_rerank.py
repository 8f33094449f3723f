import cohere
import litellm
from local import MODEL, RERANKER

options = {"query": "a cat", "documents": ["the weather", "a cat sat", "a dog"], "top_n": 2}
expected = [each.index for each in cohere.ClientV2("none", base_url=RERANKER).rerank(model=MODEL, **options).results]
assert len(expected) == 2
for provider in ("hosted_vllm", "jina_ai", "cohere"):
    reply = litellm.rerank(model=f"{provider}/{MODEL}", api_base=RERANKER, api_key="none", **options)
    assert [each["index"] for each in reply.results] == expected, provider
