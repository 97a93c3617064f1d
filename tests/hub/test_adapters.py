"""An adapter that PEFT saved loads as a model with PEFT's logits."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxlm.errors import UserError
from jaxlm.hub import export, load_pretrained, read_model_config

GPT2 = {"positions": "learned", "norm": "layer", "mlp": "gelu", "bias": "all"}
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (
            {},
            {"target_modules": "all-linear", "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        ),
        ({"bias": "qkv"}, {"use_rslora": True, "use_dora": True, "bias": "all"}),
        (GPT2, {"use_dora": True, "modules_to_save": ["ln_f"]}),
        ({}, {"target_modules": ["embed_tokens", "q_proj"]}),
        ({}, {"target_modules": ["lm_head"]}),
        ({}, {"modules_to_save": ["embed_tokens"]}),
        ({}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_logits(fields, options, tiny, gap, transformers, tmp_path):
    peft, torch = pytest.importorskip("peft", reason="needs the peers extra"), pytest.importorskip("torch")
    export(base := tiny(**fields), tmp_path / "base")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    theirs = peft.get_peft_model(theirs, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    torch.manual_seed(0)
    for parameter in theirs.parameters():
        parameter.data += 0.1 * parameter.requires_grad * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path / "adapter")
    assert (
        gap(load_pretrained(tmp_path / "adapter", dtype="float32"), theirs) < 2e-4 < 0.1 < gap(base, theirs)
    )


@pytest.fixture
def adapter(tiny, tmp_path):
    """`adapter(folder, **settings)` writes one that adds 0.75 to each weight of the base's first query."""
    export(tiny(), tmp_path / "base")

    def write(folder, more=None, **settings):
        (folder := tmp_path / folder).mkdir(exist_ok=True)
        factors = {
            f"{QUERY}.lora_A.weight": np.full((2, 32), 0.5),
            f"{QUERY}.lora_B.weight": np.full((32, 2), 0.5),
        }
        save_file(factors | (more or {}), folder / "adapter_model.safetensors")
        stated = {"peft_type": "LORA", "base_model_name_or_path": "base", "r": 2, "lora_alpha": 3} | settings
        (folder / "adapter_config.json").write_text(json.dumps(stated))
        return folder

    return write


@pytest.mark.parametrize("place", ["base", "beside"])
def test_an_adapter_is_applied_to_the_weights_in_its_folder_or_to_its_base(place, adapter, tiny):
    folder = adapter(place)
    before, after = (
        each.params["layer_0"]["attention"]["query"]["kernel"] for each in (tiny(), load_pretrained(folder))
    )
    np.testing.assert_allclose(after - before, 0.75, atol=1e-6)
    assert read_model_config(folder).width == 32


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, 'peft_type = "IA3"'),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"revision": "v2"}, "revision"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "./gone"}, "its base cannot be read"),
        ({"base_model_name_or_path": "adapter"}, "an adapter too"),
        ({"more": {"base_model.model.score.weight": np.ones(2)}}, "score.weight, which its base lacks"),
        ({"more": {f"{QUERY}.lora_A.weight": np.ones((2, 5))}}, "do not fit"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(settings, cause, adapter):
    with pytest.raises(UserError, match=cause):
        load_pretrained(adapter("adapter", **settings))
