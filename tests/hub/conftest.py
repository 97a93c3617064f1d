import functools
import json

import jax
import numpy as np
import pytest

from jaxlm.hub import load_pretrained
from jaxlm.hub.tensors import abstract_params
from jaxlm.model import LanguageModel, ModelConfig, forward
from jaxlm.tokenizers import load_tokenizer, save_for_transformers
from tests.hub.family_cases import CASES, auto_class

IDS = np.random.default_rng(0).integers(0, 258, (1, 32))


@pytest.fixture(scope="session")
def tiny():
    """`tiny(**fields)` is a model on bytes, with weights large enough that any slip shows in the logits."""

    def build(tokenizer=None, **fields):
        tokenizer = tokenizer or load_tokenizer("bytes")
        sizes = {"vocab_size": tokenizer.vocab_size, "context": 64, "layers": 1, "width": 32, "mlp_width": 48}
        config, random = ModelConfig(**sizes | fields), np.random.default_rng(0)
        params = jax.tree.map(
            lambda leaf: jax.device_put(random.normal(0, 0.5, leaf.shape).astype(leaf.dtype)),
            abstract_params(config),
        )
        return LanguageModel(config, params, tokenizer, (tokenizer.eos_id,))

    return build


@pytest.fixture(scope="session")
def reopen(transformers):
    def load(folder, **options):
        theirs, report = auto_class(
            transformers, transformers.AutoConfig.from_pretrained(folder)
        ).from_pretrained(folder, attn_implementation="eager", output_loading_info=True, **options)
        assert not any(report.values())
        return theirs

    return load


@pytest.fixture(scope="session")
def saved(transformers, reopen, tmp_path_factory):
    """Our reading of a model that transformers saved, its own, and the folder."""
    import torch

    @functools.cache
    def make(case):
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(CASES[case])))
        theirs, folder = auto_class(transformers, config).from_config(config), tmp_path_factory.mktemp(case)
        torch.manual_seed(0)
        for name, parameter in theirs.named_parameters():
            is_scale = any(word in name for word in ("norm", "ln_", "scale"))
            torch.nn.init.normal_(parameter, mean=parameter.mean().item() if is_scale else 0, std=0.25)
            # Gemma 4 does not divide its scores by √size. With keys of norm 1, float32 alone is off by 1e-4.
            if case.startswith("gemma4") and name.endswith("k_norm.weight"):
                parameter.data /= len(parameter) ** 0.5
            if name.endswith("A_log"):  # so that the state lasts
                parameter.data -= 3
        for name, buffer in theirs.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
        theirs.save_pretrained(folder)
        save_for_transformers(load_tokenizer("bytes"), folder)
        (folder / "preprocessor_config.json").write_text('{"size": 8}')
        return load_pretrained(folder, dtype="float32"), reopen(folder), folder

    return make


@pytest.fixture(scope="session")
def gap(transformers):
    """The largest difference between our model's logits and those of theirs, over 32 positions."""
    import torch

    run = jax.jit(forward, static_argnums=0)

    def measure(ours, theirs, ids=IDS):
        with torch.no_grad(), jax.default_matmul_precision("highest"):
            expected = theirs(torch.tensor(ids)).logits.numpy()
            return np.abs(np.asarray(run(ours.config, ours.params, np.asarray(ids))[0]) - expected).max()

    return measure


@pytest.fixture(scope="session")
def edit_json():
    def edit(path, drop=(), **changes):
        content = json.loads(path.read_text()) | changes
        path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))

    return edit


@pytest.fixture(scope="session")
def same_weights():
    def compare(first, second):
        return jax.tree.all(
            jax.tree.map(lambda a, b: a.dtype == b.dtype and np.array_equal(a, b), first, second)
        )

    return compare
