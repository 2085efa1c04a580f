"""A folder's tokenizer, as transformers loads it. Both the text layer and grammars start here."""

import re
from pathlib import Path
from typing import Any

from loramux.errors import ModelError

_TEKKEN = "tekken.json"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json", _TEKKEN)
_TIKTOKEN_LINE = re.compile(rb"[\w+/=]+ \d+\s")


def load_base_tokenizer(folder: Path) -> Any:
    """None if the folder has no vocabulary. Raises `ModelError`."""
    if not any((folder / name).exists() for name in _VOCABULARY_FILES):
        return None
    try:
        return load_tokenizer(folder)
    except Exception as error:
        cause = _find_damage(folder) or error
        raise ModelError(f"The tokenizer in {folder} cannot be read: {cause}") from None


def load_tokenizer(folder: Path) -> Any:
    """One of transformers' tokenizers that has a `backend_tokenizer`."""
    from transformers import AutoTokenizer, TokenizersBackend  # slow to import

    files = (*_VOCABULARY_FILES, "tokenizer_config.json")
    if [name for name in files if (folder / name).exists()] == [_TEKKEN]:
        # Mistral's own layout. AutoTokenizer would find neither special tokens nor a template.
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        return convert_tekken_tokenizer(str(folder / _TEKKEN))

    # Where mistral-common is installed, transformers prefers a class that has no such backend.
    loaded: Any = AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, mistral_format=False
    )
    find = loaded.backend_tokenizer.token_to_id
    if type(loaded).__name__ == "LlamaTokenizer" and find("▁") is None and find("Ġ") is not None:
        # A byte-level vocabulary declared as Llama 2's, whose steps would drop every space.
        # transformers notices by itself only since 5.22, and not if the config names custom code.
        return TokenizersBackend.from_pretrained(folder)
    if loaded.backend_tokenizer.get_vocab().keys() <= loaded.get_added_vocab().keys():
        raise ValueError(f"its class, {type(loaded).__name__}, finds no vocabulary in these files")
    return loaded


def _find_damage(folder: Path) -> str | None:
    """transformers takes any tokenizer.model that it cannot parse for tiktoken's, and says so."""
    from sentencepiece import SentencePieceProcessor

    path = next(folder / name for name in _VOCABULARY_FILES if (folder / name).exists())
    try:
        content = path.read_bytes()
    except OSError as error:
        return str(error)
    if content.startswith(b"version https://git-lfs"):
        return f"{path.name} is a git-lfs pointer; run `git lfs pull`"
    if path.name == "tokenizer.model" and not _TIKTOKEN_LINE.match(content):
        try:
            SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError):
            return "tokenizer.model is not a whole SentencePiece model; fetch it again"
    return None
