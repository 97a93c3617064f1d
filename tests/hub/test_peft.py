"""PEFT, with an exported adapter on the exported base, gives our logits."""

from dataclasses import replace

import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxlm.errors import UserError
from jaxlm.hub import export, load_pretrained
from jaxlm.hub.families import COHERE_BLOCK, FAMILIES, GEMMA4_BLOCK, GEMMA_BLOCK
from jaxlm.hub.peft import export_adapter
from jaxlm.model.params import VOCABULARY_TABLES

GEMMA = GEMMA_BLOCK | {"mlp": "geglu"}
CASES = {
    "llama": {},
    "mistral": {"window": 4, "tied_head": False},
    "qwen2": {"bias": "qkv", "window": 4},
    "qwen3": {"qk_norm": True},
    "gpt2": {"positions": "learned", "norm": "layer", "mlp": "gelu", "bias": "all"},
    "qwen3_moe": {"qk_norm": True, "experts": 4, "experts_per_token": 2, "layers": 2, "expert_layers": [1]},
    "gemma2": GEMMA | {"attention_soft_cap": 20.0},
    "gemma3_text": GEMMA | {"qk_norm": True},
    "gemma4_text": GEMMA4_BLOCK
    | {"mlp": "geglu", "attention_scalar": 1, "layers": 2, "shared_kv_layers": 1, "per_layer_width": 4}
    | {"experts": 4, "experts_beside_mlp": True},
    "smollm3": {"layers": 2, "rope_layers": [0]},
    "olmo2": {"block_layout": "post_norm", "qk_norm": "full"},
    "cohere": COHERE_BLOCK | {"logit_scale": 0.5},
    "cohere2": COHERE_BLOCK | {"logit_scale": 0.5, "window": 4},
    "phi3": {"rope_share": 0.5, "kv_heads": 2},
    "ministral3": {"yarn": {"factor": 4, "original_context": 8, "query_scaling": 0.1}},
    "qwen3_5_text": {"norm": "offset_rms", "qk_norm": True, "attention_gate": True, "layers": 2}
    | {"delta_net": {"key_heads": 1, "value_heads": 2, "key_size": 8, "value_size": 8}, "delta_layers": [0]},
    "arcee": {"mlp": "gelu_tanh"},
    "stablelm": {"norm": "layer", "bias": "qkv"},
    "starcoder2": {"norm": "layer", "mlp": "gelu", "bias": "all"},
}
SCALE, NEW_ROWS = 1.5, 6


def adapted(base, grows):
    """Random adapters on every kernel but the key's, another final norm, and perhaps new rows."""
    random, flat, factors = np.random.default_rng(1), flatten_dict(base.params, sep="/"), {}
    for path, leaf in flat.items():
        if path.endswith("/kernel") and "/key/" not in path:
            factors[path] = tuple(
                random.normal(0, 0.2, shape).astype("float32")
                for shape in [(len(leaf), 2), (2, leaf.shape[1])]
            )
            flat[path] = np.asarray(leaf) + SCALE * factors[path][0] @ factors[path][1]
    changed = {"final_norm/scale"} | (set(VOCABULARY_TABLES) & flat.keys() if grows else set())
    for path in changed:
        rows = len(flat[path]) + NEW_ROWS * (flat[path].ndim == 2)
        flat[path] = random.normal(0, 0.5, (rows, *flat[path].shape[1:])).astype("float32")
    config = base.config.model_copy(update={"vocab_size": len(flat["embedding"])})
    return replace(base, config=config, params=unflatten_dict(flat, sep="/")), factors, changed


def test_every_family_has_a_case():
    assert CASES.keys() == FAMILIES.keys() - {"gemma4_unified_text"}  # which has the same tensors


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("model_type", "grows"), [("llama", False), *((name, True) for name in CASES)])
def test_peft_gives_the_same_logits(model_type, grows, tiny, gap, transformers, tmp_path):
    peft = pytest.importorskip("peft", reason="needs the peers extra")
    base = tiny(**CASES[model_type])
    assert export(base, tmp_path / "base")["model_type"] == model_type
    ours, factors, changed = adapted(base, grows)
    export_adapter(ours, factors, SCALE, changed, "base", tmp_path / "adapter", "float32")

    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", attn_implementation="eager")
    theirs.resize_token_embeddings(ours.config.vocab_dim, mean_resizing=False)
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
    ids = np.arange(ours.config.vocab_dim)[None, -16:]
    assert gap(ours, theirs, ids) < 2e-4
    assert gap(load_pretrained(tmp_path / "adapter", dtype="float32"), theirs, ids) < 2e-4
    assert gap(ours, theirs.merge_and_unload(), ids) < 2e-4


def test_trained_experts_are_refused_and_not_left_out(tiny, tmp_path):
    ours, factors, _ = adapted(tiny(**CASES["qwen3_moe"]), grows=False)
    with pytest.raises(UserError, match="expert_up was trained"):
        export_adapter(ours, factors, SCALE, {"layer_1/mlp/expert_up"}, None, tmp_path / "out", "float32")
    assert not (tmp_path / "out").exists()
