import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

from loramux import RequestError, SamplingParams
from loramux.engine.messages import Output
from loramux.text.tokenizer import Tokenizer
from loramux.text.transcript import Transcript
from loramux.text.vocabulary import Vocabulary

END = 256


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<end>"])
    return Tokenizer(Vocabulary(backend), {}, {}, frozenset([END]))


def sentence_piece():
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<end>": END, "a": 257, "▁b": 258}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return Tokenizer(Vocabulary(backend), {}, {}, frozenset([END]))


BYTES = byte_level()


def stream(token_ids, tokenizer=BYTES, last="length", **params):
    transcript = Transcript(tokenizer, SamplingParams(**params), num_prompt_tokens=1)
    chunks = []
    for count, token_id in enumerate(token_ids, 1):
        transcript.add(Output("id", token_id, last if count == len(token_ids) else None))
        chunks.append(transcript.take().text)
    assert "".join(chunks) == transcript.result().text
    return chunks, transcript.result()


def test_a_character_split_over_tokens_arrives_whole():
    chunks, _ = stream(BYTES.encode("é🙂!"))
    assert chunks == ["", "é", "", "", "", "🙂", "!"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, END), min_size=1, max_size=30))
def test_any_tokens_stream_to_what_decoding_them_at_once_gives(token_ids):
    assert stream(token_ids)[1].text == BYTES.vocabulary.backend.decode(token_ids)


@settings(derandomize=True, deadline=None)
@given(st.text("abé", min_size=1), st.text("abé", min_size=1, max_size=4))
def test_text_ends_before_the_stop_string_and_none_of_it_leaks(text, stop):
    _, result = stream(BYTES.encode(text), stop=stop)
    assert result.text == text.split(stop)[0]
    assert result.finish_reason == ("stop" if stop in text else "length")


def test_only_text_that_may_begin_a_stop_string_is_held_back():
    assert stream(BYTES.encode("xENyE"), stop="END")[0] == ["x", "", "", "ENy", "E"]


def test_stop_strings_before_min_tokens_do_not_count():
    _, result = stream(BYTES.encode("a.bc.d"), stop=".", min_tokens=3)
    assert (result.text, len(result.token_ids)) == ("a.bc", 5)


def test_a_stop_token_is_among_the_tokens_but_not_in_the_text():
    token_ids = BYTES.encode("ab")
    _, result = stream(token_ids, last="stop", stop_token_ids=token_ids[1:])
    assert (result.text, result.token_ids) == ("a", token_ids)


def test_a_continuation_keeps_its_first_space():
    assert stream([258, 258], sentence_piece())[1].text == " b b"


def test_an_invalid_byte_after_sent_bytes_does_not_end_the_stream():
    assert stream([0x41, 0xFF, 257, 258], sentence_piece())[1].text == "A\ufffda b"


def test_a_model_without_a_tokenizer_gives_tokens_and_refuses_text():
    bare = Tokenizer(None, {}, {}, frozenset())
    assert stream([1, 2], bare)[1].token_ids == [1, 2]
    with pytest.raises(RequestError, match="no tokenizer"):
        bare.add_stop_tokens(SamplingParams(stop="x"))
