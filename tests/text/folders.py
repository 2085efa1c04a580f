"""Tiny tokenizers in each form that is found on the hub, and the places that hold a template."""

import base64
import functools
import io
import json

import sentencepiece
import tokenizers
import transformers
from tokenizers import normalizers, processors

from tests.zoo.bases import BASES, VOCAB, build_tokenizer

CONFIG = "tokenizer_config.json"


def write(path, content):
    path.write_text(json.dumps(content))


def edit(path, *removed, **changes):
    saved = json.loads(path.read_text()) if path.exists() else {}
    write(path, {name: saved[name] for name in saved if name not in removed} | changes)


def added_token(content, **more):
    flags = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], False)
    return {"content": content, **flags, **more}


def transformers_5(folder):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)


def vocab_and_merges(folder):
    """What a slow tokenizer of transformers 4 saved."""
    build_tokenizer().backend_tokenizer.model.save(str(folder))
    names = {"pad_token": "<|endoftext|>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    listed = {index: added_token(text, special=True) for index, text in enumerate(names.values())}
    edit(folder / CONFIG, tokenizer_class="Qwen2Tokenizer", added_tokens_decoder=listed, **names)


def special_tokens_map(folder):
    """The oldest layout: only special_tokens_map.json names the special tokens."""
    build_tokenizer().backend_tokenizer.save(str(folder / "tokenizer.json"))
    edit(folder / CONFIG, tokenizer_class="PreTrainedTokenizerFast")
    names = {"bos_token": added_token("<|im_start|>"), "eos_token": "<|im_end|>"}
    write(folder / "special_tokens_map.json", names)


def llama_3(folder):
    """A BOS from the post-processor, and a special token under a name of the model's own."""
    backend = build_tokenizer().backend_tokenizer
    start = [("<|im_start|>", 1)]
    backend.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=start)
    backend.save(str(folder / "tokenizer.json"))
    edit(
        folder / CONFIG,
        tokenizer_class="PreTrainedTokenizerFast",
        bos_token=added_token("<|im_start|>", __type="AddedToken"),
        eos_token="<|im_end|>",
        extra_special_tokens={"turn_token": "<|endoftext|>"},
    )


def with_a_prefix_space(folder):
    llama_3(folder)
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    edit(folder / "tokenizer.json", pre_tokenizer=json.loads(splitter.__getstate__()))


def byte_level_declared_as_llama(folder):
    llama_3(folder)
    edit(folder / CONFIG, tokenizer_class="LlamaTokenizerFast", legacy=True)


@functools.cache
def _sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the sea is there, and it is these stars that shine on it"] * 8),
        model_writer=model,
        vocab_size=VOCAB - 10,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def sentencepiece_alone(folder):
    (folder / "tokenizer.model").write_bytes(_sentencepiece_model())
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    edit(folder / CONFIG, tokenizer_class="LlamaTokenizer", add_bos_token=True, **names)


def llama_2(folder):
    """Its tokenizer.json has the steps of transformers 4, which transformers 5 rebuilds."""
    sentencepiece_alone(folder)
    backend = transformers.LlamaTokenizer.from_pretrained(folder).backend_tokenizer
    backend.pre_tokenizer = None
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    backend.save(str(folder / "tokenizer.json"))
    edit(folder / CONFIG, legacy=False)


def tekken_alone(folder):
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    pieces = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b" s", b"ea"]
    config = {
        "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+",
        "num_vocab_tokens": len(pieces),
        "default_vocab_size": len(pieces) + len(special),
        "default_num_special_tokens": len(special),
        "version": "v7",
    }
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    controls = [
        {"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(special)
    ]
    write(folder / "tekken.json", {"config": config, "vocab": vocab, "special_tokens": controls})


def tekken_with_a_config(folder):
    tekken_alone(folder)
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    edit(folder / CONFIG, tokenizer_class="PreTrainedTokenizerFast", **names)


FORMS = {
    transformers_5: "qwen2",
    vocab_and_merges: "qwen2",
    special_tokens_map: "llama",
    llama_3: "llama",
    with_a_prefix_space: "llama",
    byte_level_declared_as_llama: "llama",
    sentencepiece_alone: "llama",
    llama_2: "llama",
    tekken_with_a_config: "mistral",
}
"""Each, with the family that it comes with."""


def save_base(folder, form, family=None):
    """A model without weights."""
    folder.mkdir()
    form(folder)
    config = BASES[family or FORMS[form]] | {"vocab_size": VOCAB, "eos_token_id": 2}
    write(folder / "config.json", config)
    return folder


def in_the_config(folder, default, for_tools):
    edit(folder / CONFIG, chat_template=default)


def listed_in_the_config(folder, default, for_tools):
    named = {"default": default, "tool_use": for_tools, "rag": "unused"}
    edit(folder / CONFIG, chat_template=[{"name": n, "template": t} for n, t in named.items()])


def in_a_file_beside_stale_ones(folder, default, for_tools):
    listed_in_the_config(folder, "stale", "stale")
    (folder / "chat_template.jinja").write_bytes(f"{default}\r\n".encode())


def in_two_files(folder, default, for_tools):
    (folder / "chat_template.jinja").write_text(default)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(for_tools)


PLACES = [in_the_config, listed_in_the_config, in_a_file_beside_stale_ones, in_two_files]


def as_a_trainer_saves_it(base, folder):
    """With a new pad token and a new word, and with truncation and padding left switched on."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, mistral_format=False)
    tokenizer.add_special_tokens({"pad_token": "<new pad>"})
    tokenizer.add_tokens([tokenizers.AddedToken("<new>", lstrip=True)])
    tokenizer(["a", "b"], truncation=True, padding="max_length", max_length=4)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)


def as_copied_by_hand(base, folder):
    for path in base.iterdir():
        if path.name != "config.json":
            (folder / path.name).write_bytes(path.read_bytes())
