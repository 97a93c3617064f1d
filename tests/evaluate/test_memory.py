"""Running out of memory is one line, outside training too."""

import jax
import pytest

from jaxlm import LanguageModel, ModelConfig, UserError, bits_per_byte, hub, load, load_tokenizer, score
from jaxlm.evaluate import log_probs, scoring


def exhausted(*_, **__):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1 bytes.\nAnd pages more.")


@pytest.mark.parametrize(
    ("module", "name", "call", "remedy"),
    [
        (hub, "load_pretrained", lambda model: load("some/model"), "bfloat16"),
        (log_probs, "_hidden", lambda model: bits_per_byte(model, {"text": ["abc"]}), "smaller context"),
        (scoring, "_score_requests", lambda model: score(model, ["abc"]), "smaller context"),
    ],
)
def test_it_names_a_remedy(monkeypatch, module, name, call, remedy):
    monkeypatch.setattr(module, name, exhausted)
    with pytest.raises(UserError, match=rf"^The CPU ran out of memory\. .*{remedy}.*\.$"):
        call(LanguageModel(ModelConfig(vocab_size=258), {}, load_tokenizer("bytes")))
