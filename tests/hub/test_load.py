import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxlm.errors import UserError
from jaxlm.hub import export, load_pretrained, read_model_config
from jaxlm.model.sharding import MeshConfig, make_mesh, parameter_shardings
from jaxlm.tokenizers.record import RECORD_FILE

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    model, folder = tiny(layers=2), tmp_path_factory.mktemp("original")
    export(model, folder)
    return model, folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[1], tmp_path / "model")


def rewrite(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file(
        {name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors"
    )


def refusal(folder):
    with pytest.raises(UserError) as caught:
        load_pretrained(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors | {HEAD: tensors[EMBEDDING]},
        lambda tensors: tensors | {HEAD: tensors[EMBEDDING], EMBEDDING: None},
        lambda tensors: {name.removeprefix("model."): value for name, value in tensors.items()},
        lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4)},
    ],
    ids=["both tied tensors", "the head alone", "the bare decoder", "old buffers"],
)
def test_each_way_to_save_a_tied_model_loads(change, original, folder, same_weights):
    rewrite(folder, change)
    assert same_weights(load_pretrained(folder, dtype="float32").params, original[0].params)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors | {NORM: None}, f"lacks the tensor {NORM}"),
        (lambda tensors: tensors | {NORM: np.ones(5, "f")}, "shape (5,), not (32,)"),
        (lambda tensors: tensors | {NORM: np.ones(32, "int8")}, "quantised"),
        (lambda tensors: tensors | {"model.layers.0.mlp.up_proj.bias": np.ones(48)}, "up_proj.bias"),
        (lambda tensors: tensors | {HEAD: tensors[EMBEDDING] + 1}, "tie_word_embeddings"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(change, named, folder):
    rewrite(folder, change)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"tie_word_embeddings": False}, f"lacks the tensor {HEAD}"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"num_hidden_layers": 4000}, "too few tensors"),
        ({"model_type": "gemma"}, 'model_type = "gemma"'),
        ({"hidden_act": "relu"}, 'hidden_act = "relu"'),
        ({"hidden_size": "wide"}, "'wide'"),
        ({"drop": ["hidden_size"]}, "hidden_size is missing"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling.rope_type = "dynamic"'),
        ({"rope_parameters": {"rope_type": "yarn"}}, '"yarn"'),
        ({"rope_parameters": {"new_idea": 3}}, "rope_parameters.new_idea"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 0}, "sliding_window_pattern"),
        ({"model_type": "gemma2", "layer_types": ["full_attention"]}, "for each layer"),
        ({"model_type": "cohere2", "num_hidden_layers": 10**9}, "4096"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "stablelm"}, "partial_rotary_factor = 0.25"),
    ],
)
def test_settings_that_are_not_followed_are_refused_by_name(changes, named, folder, edit_json):
    edit_json(folder / "config.json", **changes)
    assert named in refusal(folder)


def test_a_config_saved_on_windows_with_notes_of_its_own_loads(original, folder):
    settings = json.loads((folder / "config.json").read_text()) | {
        "my_note": "第二版",
        "sliding_window": None,
    }
    text = json.dumps(settings, indent=1, ensure_ascii=False)
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_model_config(folder) == read_model_config(original[1])


@pytest.mark.parametrize(
    "file", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"]
)
@pytest.mark.parametrize("damage", ["cut short", "empty", "an LFS pointer"])
def test_a_damaged_file_is_named(file, damage, folder):
    whole = (folder / file).read_bytes()
    contents = {"cut short": whole[:-9], "empty": b"", "an LFS pointer": b"version 1\noid sha256:0\nsize 1\n"}
    (folder / file).write_bytes(contents[damage])
    assert file in refusal(folder)


def test_a_missing_shard_is_named(original, tmp_path):
    export(original[0], tmp_path, shard_bytes=40_000)
    (last := max(tmp_path.glob("*.safetensors"))).unlink()
    assert last.name in refusal(tmp_path)


def test_pickled_weights_are_not_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "no pickles" in refusal(folder)


def test_a_wrong_path_says_what_is_wanted(folder):
    assert "no model folder" in refusal(str(folder / "typo"))
    assert "is a file" in refusal(folder / "config.json")
    assert "holds no config.json" in refusal(folder.parent)


def test_end_ids_come_from_the_generation_config_then_the_config(folder, edit_json):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[0, 9])
    assert load_pretrained(folder).end_ids == (0, 9)
    (folder / "generation_config.json").unlink()
    assert load_pretrained(folder).end_ids == (7,)


def test_each_tensor_goes_where_it_is_placed(original, same_weights):
    mesh = make_mesh(MeshConfig(fsdp=jax.device_count()))
    placed = load_pretrained(
        original[1], dtype="float32", place=lambda shapes: parameter_shardings(mesh, shapes)
    )
    assert jax.tree.map(lambda leaf: leaf.sharding, placed.params) == parameter_shardings(mesh, placed.params)
    assert same_weights(placed.params, original[0].params)


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({"model_type": "mistral", "use_sliding_window": False, "max_window_layers": 28}, 8),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, None),
        ({"model_type": "qwen2", "use_sliding_window": False}, None),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2}, None),
        ({"model_type": "llama", "use_sliding_window": False}, None),
    ],
)
def test_only_the_switches_that_a_type_obeys_turn_its_window_off(changes, window, folder, edit_json):
    edit_json(folder / "config.json", sliding_window=8, **changes)
    assert read_model_config(folder).window == window


def test_a_prompt_opens_as_in_transformers_when_bos_token_was_renamed(folder, edit_json, transformers):
    (folder / RECORD_FILE).unlink()
    edit_json(folder / "tokenizer_config.json", bos_token="<|endoftext|>")
    expected = transformers.AutoTokenizer.from_pretrained(folder)("hi").input_ids
    assert load_pretrained(folder).encode_prompt("hi") == expected == [256, *b"hi"]

    edit_json(folder / "tokenizer_config.json", chat_template="{{ bos_token }}")
    assert "opens each text with <|startoftext|>, but bos_token is <|endoftext|>" in refusal(folder)


def test_a_folder_without_tokenizer_json_keeps_its_framing(folder, edit_json):
    (folder / "tokenizer.json").unlink()
    assert load_pretrained(folder).adds_start
    edit_json(folder / "tokenizer_config.json", add_bos_token=False)
    assert not load_pretrained(folder).adds_start
