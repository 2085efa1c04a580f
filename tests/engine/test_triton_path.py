"""The whole engine on the Triton kernels, interpreted, with batches padded as graphs pad them."""

import pytest
import torch

from loramux.engine.worker.batch_buffer import BatchShape
from loramux.engine.worker.runner import Runner
from tests.engine.checks import GREEDY, TOLERANCE, small_llm
from tests.kernels.fixtures import gpu
from tests.zoo import cached_zoo


def decode_padded(self, chunks, shape):
    padded = BatchShape(shape.num_rows + 2, True, 64, shape.has_vectors)
    self._buffer.fill(chunks, padded)
    embeddings = torch.nn.functional.pad(self._embed(chunks), (0, 0, 0, 2), value=torch.nan)
    return self._model(embeddings, self._buffer.view(padded))[: shape.num_rows]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs every engine test on this path")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", ["tied_embed_lora_ensured", "saved_norms", "experts_only_down"])
def test_interpreted_kernels_match_peft(case, monkeypatch):
    monkeypatch.setattr("loramux.engine.worker.shard.select_kernels", lambda _: gpu)
    monkeypatch.setattr(Runner, "_decode", decode_padded)
    entry = cached_zoo()[case]
    prompt = entry.prompts[0]
    with small_llm(entry.base) as llm:
        llm.load_adapter(case, entry.adapter)
        (result,) = llm.generate(
            prompt.token_ids, GREEDY.model_copy(update={"max_tokens": 2}), case
        )
    assert result.token_ids == prompt.reference.token_ids[:2]
    assert result.logprobs == pytest.approx(prompt.reference.logprobs[:2], abs=TOLERANCE)
