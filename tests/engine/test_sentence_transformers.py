"""A folder that sentence-transformers saved gives that library's own vectors."""

import pytest
import tokenizers

from loramux import RequestError
from tests.engine.checks import TOLERANCE, small_llm
from tests.zoo.adapters import _randomise
from tests.zoo.bases import HIDDEN, build_base, build_tokenizer, seeded

pytestmark = pytest.mark.slow

TEXTS = ["The rain stays in the East", " a ", "sea " * 10]
PROMPTS = {"query": "Query: ", "document": ""}


def save_model(folder, *, has_template, task_type=None, max_seq_length=None, **pooling):
    import peft
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    base, tokenizer = build_base("qwen3", folder / "base"), build_tokenizer()
    if not has_template:
        (base / "chat_template.jinja").unlink()
        tokenizer.chat_template = None
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="$A <|im_end|>", special_tokens=[("<|im_end|>", 2)]
        )
        tokenizer.save_pretrained(base)
    steps = [Transformer(str(base), max_seq_length=max_seq_length), Pooling(HIDDEN, **pooling)]
    model = SentenceTransformer(
        modules=[*steps, Normalize()], prompts=PROMPTS, default_prompt_name="query", device="cpu"
    )
    with seeded(0):
        model.add_adapter(peft.LoraConfig(task_type=task_type, target_modules="all-linear"))
        _randomise(steps[0].model)
    model.save(str(folder / "adapter"))
    return base, SentenceTransformer(str(folder / "adapter"), device="cpu")


@pytest.mark.parametrize(
    "options",
    [
        dict(has_template=True, pooling_mode="lasttoken", task_type="FEATURE_EXTRACTION"),
        dict(has_template=True, pooling_mode="mean", include_prompt=False),
        dict(has_template=False, pooling_mode="lasttoken", max_seq_length=16),
        dict(has_template=False, pooling_mode="mean", include_prompt=False),
    ],
    ids=str,
)
def test_its_own_vectors(options, tmp_path):
    base, model = save_model(tmp_path, **options)
    with small_llm(base, adapters={"search": tmp_path / "adapter"}, max_batch_tokens=5) as llm:
        for prompt_name in (None, "document"):
            results = llm.embed(TEXTS, "search", prompt_name=prompt_name)
            for result, own in zip(results, model.encode(TEXTS, prompt_name), strict=True):
                assert result.vector == pytest.approx(own.tolist(), abs=TOLERANCE)
        assert llm.embed(TEXTS[0])[0].vector != pytest.approx(results[0].vector, abs=0.01)


def test_a_chat_past_the_saved_maximum_is_refused(tmp_path):
    base, _ = save_model(tmp_path, has_template=True, max_seq_length=16)
    llm = small_llm(base, adapters={"search": tmp_path / "adapter"})
    with llm, pytest.raises(RequestError, match="maximum of 16"):
        llm.embed(TEXTS[0], "search")
