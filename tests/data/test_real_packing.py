import jax
import numpy as np
import pytest

from jaxlm.corpus import CorpusConfig
from jaxlm.data import DataConfig, pack
from jaxlm.data.mixture import Mixture
from jaxlm.model import ModelConfig, cross_entropy, init_params
from jaxlm.prepare import PrepareConfig, prepare
from jaxlm.tokenizers import load_tokenizer


@pytest.mark.parametrize(
    ("name", "least"), [("openai-community/gpt2", 0.98), ("HuggingFaceTB/SmolLM2-135M-Instruct", 0.97)]
)
@pytest.mark.slow
def test_gsm8k_packs_densely_and_its_loss_equals_the_unpacked_loss(name, least, hub, shared_data, tmp_path):
    tokenizer = load_tokenizer(hub(name))
    corpus = CorpusConfig(
        files=shared_data("gsm8k") / "train.jsonl", prompt_field="question", response_field="answer"
    )
    store = prepare(corpus, PrepareConfig(validation_fraction=0), tokenizer, tmp_path, workers=1)
    mixture = Mixture(store.train, DataConfig(), length=1024, batch_size=1)
    print(f"{name}: {mixture.real_token_share():.2%} real tokens")
    assert mixture.real_token_share() >= least

    config = ModelConfig(
        vocab_size=tokenizer.vocab_size, context=1024, layers=1, width=16, heads=2, init_std=0.5
    )
    params, loss = init_params(config, jax.random.key(0)), jax.jit(cross_entropy, static_argnums=0)
    (source,) = mixture.sources
    documents = [slice(*span) for span in source.layout[len(source.layout) // 2]]
    ids, scored = (
        [array[part] for part in documents] for array in (source.documents.tokens, source.documents.scored)
    )
    packed = pack(ids, 1024, scored)
    alone = [loss(config, params, pack([one], 1024, [flags])) for one, flags in zip(ids, scored, strict=True)]
    assert len(packed.inputs) == 1 < len(ids)
    np.testing.assert_allclose(loss(config, params, packed), np.sum(alone, axis=0), rtol=1e-5)
