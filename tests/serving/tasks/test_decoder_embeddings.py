"""A decoder that sentence-transformers saved gives that library's vectors."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from sentence_transformers import SentenceTransformer
from tokenizers import processors

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_convert.conversion import convert
from mtnlg_serve import LLM
from mtnlg_serve.v1 import service_pb2 as pb
from mtnlg_train import cli as train
from support import tiny
from support.berts import assert_close
from support.model_types import save_embedder
from support.servers import Server

pytestmark = pytest.mark.slow
TEXTS = ["What is a block?", "", tiny.TEXT[2000:2600], "a", tiny.TEXT[300:380], tiny.TEXT[700:1500]]


def save(folder, ends_in_eos=True, **pooling):
    """Like Qwen3-Embedding's, the tokenizer ends each text with the token that is pooled, and pads on the left."""
    save_embedder(folder, "qwen3", **pooling)
    tokenizer = Tokenizer.deserialize(*tiny.tokenizer().serialize())
    if ends_in_eos:
        end = "<|endoftext|>", tokenizer.eos_id
        tokenizer._backend.post_processor = processors.TemplateProcessing(f"$A {end[0]}", special_tokens=[end])
    tokenizer.save(folder)
    edit(folder / "tokenizer_config.json", pad_token="<|endoftext|>", padding_side="left")
    return folder


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def theirs(folder, texts=TEXTS, batch_size=32, **options):
    model = SentenceTransformer(str(folder), device="cpu", local_files_only=True)
    return model.encode(texts, batch_size=batch_size, **options)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("embedder"))


def test_vectors_are_the_librarys_and_survive_conversion(embedder, tmp_path):
    convert(embedder, tmp_path / "split", tp=2, pp=2)
    convert(tmp_path / "split", tmp_path / "back", to="hf")
    tiny.load_quietly(tmp_path / "back", "AutoModel")
    expected = theirs(embedder, prompt_name="query")
    assert_close(theirs(tmp_path / "back", prompt_name="query"), expected)
    with LLM(tmp_path / "split", threads=1) as llm:
        assert llm.tasks == ["embeddings", "tokenize", "detokenize"]
        assert_close(llm.embed(TEXTS, prompt_name="query"), expected)
        assert_close(llm.embed(TEXTS), theirs(embedder))
        assert_close(llm.embed(llm.tokenize(TEXTS).token_ids), theirs(embedder))
        with pytest.raises(MtnlgError, match="do not end with 0"):
            llm.embed([[5, 6]])
        with pytest.raises(MtnlgError, match="maximum context length is 80"):
            llm.embed(TEXTS, truncate=False)
        with pytest.raises(MtnlgError, match="to give embeddings"):
            llm.generate("a")


@pytest.mark.parametrize("ends_in_eos", [True, False])
def test_texts_longer_than_a_step_are_pooled_across_chunks_in_any_mode(tmp_path, ends_in_eos):
    modes = ["cls", "max", "mean", "weightedmean", "lasttoken"]
    folder, texts = save(tmp_path, ends_in_eos, pooling_mode=modes, include_prompt=False), [*filter(None, TEXTS)]
    with LLM(folder, threads=1, step_tokens=9) as llm:
        for options in ({}, {"prompt_name": "query"}):
            # Alone, since the library's weights by position would count a batch's padding.
            assert_close(llm.embed(texts, **options), theirs(folder, texts, batch_size=1, **options))
        if not ends_in_eos:
            with pytest.raises(MtnlgError, match="an empty text has no token"):
                llm.embed("")


def test_a_server_in_two_stages_serves_many_calls_at_once(embedder):
    expected = theirs(embedder)
    with Server(embedder, "--pp", 2, "--step-tokens", 24) as server, ThreadPoolExecutor(6) as pool:
        create = server.openai.embeddings.create
        for reply in pool.map(lambda _: create(input=TEXTS, model="tiny"), range(6)):
            assert_close([each.embedding for each in reply.data], expected)
        assert_close([each.embedding for each in server.grpc.Embed(pb.EmbedRequest(texts=TEXTS)).results], expected)
        assert not server.complaints()


def test_what_cannot_work_is_refused(tmp_path, monkeypatch, capsys):
    folder = save(tmp_path / "model")
    with pytest.raises(MtnlgError, match=r"gives embeddings.*Drop --speculate"):
        LLM(folder, speculate=True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(tiny.TEXT[:9000])
    (tmp_path / "a.yaml").write_text("{model: model, data: a.txt, steps: 1, data_cache: cache}")
    with pytest.raises(SystemExit, match="1"):
        train.main(["a.yaml"])
    assert "no LM head to train" in capsys.readouterr().err
    edit(folder / "config.json", auto_map={"AutoModel": "modeling.Bidirectional"})
    with pytest.raises(MtnlgError, match="auto_map"):
        find_model(folder)
