import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtnlg_serve.engine.messages import EngineOutput
from mtnlg_serve.frontend.detokenizer import IncrementalDetokenizer, TokenBytes
from mtnlg_serve.frontend.output_processor import OutputProcessor, join_chunks
from support import tiny
from support.fake_backend import make_request


def chunks_of(tokens, step_size=1, **options):
    """What a client gets if the engine produces `tokens`, `step_size` at a time."""
    request = make_request([0], **options)
    output_processor = OutputProcessor([request], TokenBytes(tiny.tokenizer()))
    outputs = [
        EngineOutput(
            request.id,
            0,
            tokens[start : start + step_size],
            [],
            [],
            None if start + step_size < len(tokens) else "length",
        )
        for start in range(0, len(tokens), step_size)
    ]
    return [chunk for output in outputs if (chunk := output_processor.process(output))]


def test_characters_that_span_tokens_stay_whole():
    tokens = tiny.tokenizer().encode("日本語🙂")
    assert [chunk.text for chunk in chunks_of(tokens) if chunk.text] == ["日", "本", "語", "🙂"]
    assert join_chunks(chunks_of(tokens[:-1]))[0].text == "日本語\ufffd"


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [("lo wo", "Hel", "stop"), ("again!", "Hello world again", "length"), (["rld", "world"], "Hello ", "stop")],
)
def test_stop_strings_are_matched_as_text_and_never_leak(stop, text, reason):
    (whole,) = join_chunks(chunks_of(tiny.tokenizer().encode("Hello world again"), stop=stop))
    assert (whole.text, whole.finish_reason) == (text, reason)


def test_only_a_possible_start_of_a_stop_string_is_held_back():
    stream = IncrementalDetokenizer(["aab"])
    assert [stream.add(data) for data in (b"xa", b"a", b"a", b"c", b"aa", b"bz")] == ["x", "", "a", "aac", "", ""]
    assert stream.stopped


def test_offsets_count_characters_also_after_a_broken_one():
    tokens = [*tiny.tokenizer().encode("é")[:1], *tiny.tokenizer().encode("xéy")]
    (whole,) = join_chunks(chunks_of(tokens))
    assert (whole.text, whole.offsets) == ("\ufffdxéy", [0, 1, 2, 2, 3])
    assert TokenBytes(tiny.tokenizer()).offsets(tokens, whole.text) == whole.offsets


def test_a_token_that_the_tokenizer_added_takes_no_room_in_the_prompt():
    tokens = [tiny.tokenizer().eos_id, *tiny.tokenizer().encode("QZ")]
    assert TokenBytes(tiny.tokenizer()).offsets(tokens, "QZ") == [0, 0, 1]


@settings(max_examples=150)
@given(
    tokens=st.lists(st.integers(0, 300) | st.sampled_from([65, 66]), min_size=1, max_size=30),
    stop=st.lists(st.text("ab", min_size=1, max_size=3), max_size=2),
    step_size=st.integers(1, 5),
)
def test_chunking_never_changes_a_reply(tokens, stop, step_size):
    streamed, plain = (join_chunks(chunks_of(tokens, size, stop=stop))[0] for size in (step_size, len(tokens)))
    assert (streamed.text, streamed.tokens, streamed.offsets) == (plain.text, plain.tokens, plain.offsets)
    decoded = tiny.tokenizer().decode(plain.tokens, skip_special=True)
    assert plain.text == decoded[: min((decoded.find(each) for each in stop if each in decoded), default=None)]
