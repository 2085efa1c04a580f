import pytest

from loramux import AdapterError
from loramux.adapters.sources.folder import FolderSource
from tests.zoo import cached_zoo, edits


def write(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def test_summary_of_a_plain_adapter(open_store):
    folder = cached_zoo()["only_v_proj"].adapter
    assert open_store().check(FolderSource(folder)).summary.model_dump() == {
        "lora_ranks": (8,),
        "targets": ("v_proj",),
        "features": (),
        "num_parameters": 3 * 8 * (128 + 32),
        "file_bytes": sum(path.stat().st_size for path in folder.iterdir()),
        "vocab_size": 300,
        "has_tokenizer": False,
        "has_chat_template": False,
        "stop_token_ids": (),
        "warnings": (),
        "classifier": None,
        "embedder": None,
    }


def test_summary_tells_what_else_an_adapter_brings(open_store, copy_of):
    folder = copy_of(
        "resized_vocab_lora", write("generation_config.json", b'{"eos_token_id": 301}')
    )
    summary = open_store().check(FolderSource(folder)).summary
    assert summary.features == ("embedding_lora", "head_lora", "token_rows", "added_tokens")
    assert (summary.vocab_size, summary.stop_token_ids) == (309, (301,))
    assert summary.has_tokenizer and summary.has_chat_template


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_summary_warns_of_what_is_passed_over(open_store, copy_of, mark):
    tokenizer = mark + (cached_zoo()["resized_vocab"].adapter / "tokenizer.json").read_bytes()
    folder = copy_of("config_future_fields", write("tokenizer.json", tokenizer))
    assert open_store().check(FolderSource(folder)).summary.warnings == (
        "adapter_config.json: unknown fields are ignored: trained_by",
        "tokenizer.json: 9 of its tokens have no embedding",
    )


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (
            edits.set_config(lora_alpha=0),
            "lora_alpha, or its entry in alpha_pattern, is 0 for 9 of",
        ),
        (edits.set_config(alpha_pattern={"q_proj": 0.0}), "is 0 for 3 of the 9"),
        (edits.change_each(lambda old: old * (len(old) == 3)), "all zeros, as before training"),
    ],
)
def test_summary_warns_of_lora_that_has_no_effect(open_store, copy_of, edit, words):
    (warning,) = open_store().check(FolderSource(copy_of("rank_3", edit))).summary.warnings
    assert words in warning


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", b'{"version": "1', "not a whole tokenizer"),
        ("tokenizer.model", edits.LFS_POINTER, "git-lfs pointer"),
        ("tokenizer_config.json", b"", "not valid JSON"),
        ("chat_template.jinja", b"caf\xe9", "not UTF-8"),
        ("generation_config.json", b'{"eos_token_id": "end"}', "not a token id"),
    ],
)
def test_a_broken_side_file_refuses_the_adapter(name, content, cause, open_store, copy_of):
    with pytest.raises(AdapterError, match=f"{name}: .*{cause}"):
        open_store().put(FolderSource(copy_of("rank_3", write(name, content))))
