import json

import jax
import pytest

import jaxlm

RUN = """
base = "base"
corpus.files = "prompts.jsonl"
prepare.validation_fraction = 0.2
data.length = 24
optimizer = {learning_rate = 0.01, warmup_steps = 1}
train = {steps = 6, batch_size = 4, checkpoint_every = 3, log_every = 1, early_stopping = false}
evaluate = {max_bytes = 20, languages = ["en"]}
"""


def tiny(seed, **sizes):
    sizes = {"vocab_size": 258, "context": 96, "layers": 1, "width": 16, "heads": 2, "init_std": 0.3} | sizes
    config, tokenizer = jaxlm.ModelConfig(**sizes), jaxlm.load_tokenizer("bytes")
    return jaxlm.LanguageModel(config, jaxlm.init_params(config, jax.random.key(seed)), tokenizer, (257,))


@pytest.fixture(scope="session", name="tiny")
def tiny_model():
    return tiny


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder with `run.toml`, its `base`, and prompts with responses."""
    monkeypatch.chdir(tmp_path)
    jaxlm.export(tiny(0), "base")
    records = [{"prompt": f"{n}+{n}=", "response": str(2 * n)} for n in range(20)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "run.toml").write_text(RUN)
    return tmp_path
