"""Model merging: weighted averages (model soups) and task arithmetic (chat vectors)."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float

from jaxlm.errors import UserError
from jaxlm.hub.card import merged_card
from jaxlm.model import LanguageModel
from jaxlm.model.config import HOW_COMPUTED
from jaxlm.tokenizers import Tokenizer

NOT_COMPARED = {
    *(*HOW_COMPUTED, "dtype", "dropout", "init_std", "context", "balancing_weight", "index"),
    *("kv_heads", "head_size", "mlp_width", "expert_width"),  # in the shapes, whether they are set or not
    *("window_layers", "rope_layers", "expert_layers", "local_rope_theta"),  # in each layer's own settings
}


def average_models(
    models: Sequence[LanguageModel], weights: Sequence[float] | None = None, names: Sequence[str] = ()
) -> LanguageModel:
    """The weighted mean of models that descend from one base. `names` are for messages.

    Weights are scaled to add up to 1. The result chats as the first model that has a chat template does.
    """
    weights = [1.0] * len(models) if weights is None else weights
    if len(models) < 2:
        raise UserError("An average needs two or more models.")
    if len(weights) != len(models):
        raise UserError(f"There are {len(models)} models and {len(weights)} weights. Give one for each.")
    if not (all(0 <= weight < math.inf for weight in weights) and any(weights)):
        raise UserError("Weights must be finite, not negative and not all 0. To subtract, add a difference.")
    shares = [weight / sum(weights) for weight in weights]
    method = f"an average with the weights {', '.join(f'{share:.3g}' for share in shares)}"
    counted = [model for model, share in zip(models, shares, strict=True) if share]
    like = next((model for model in counted if model.tokenizer.chat_template), counted[0])
    return _combine(models, shares, names, like, method)


def add_difference(
    model: LanguageModel,
    plus: LanguageModel,
    minus: LanguageModel,
    scale: float = 1.0,
    names: Sequence[str] = ("model", "plus", "minus"),
) -> LanguageModel:
    """`model + scale × (plus − minus)`, which gives `model` what training made of `minus`.

    The result chats as `plus` does, if that has a chat template and is added, and else as `model` does.
    """
    if not math.isfinite(scale):
        raise UserError(f"Cannot scale a difference by {scale}. Give a number, such as 0.5.")
    method = f"the first plus {scale:g} × (the second − the third)"
    like = plus if scale > 0 and plus.tokenizer.chat_template else model
    return _combine([model, plus, minus], [1, scale, -scale], names, like, method)


def _combine(
    models: Sequence[LanguageModel],
    factors: Sequence[float],
    names: Sequence[str],
    like: LanguageModel,
    method: str,
) -> LanguageModel:
    """A linear combination of the weights, with the tokenizer and the generation settings of `like`."""
    names = names or [f"model {number}" for number in range(1, len(models) + 1)]
    for name, model in zip(names[1:], models[1:], strict=True):
        if mismatch := _mismatch(models[0], model):
            raise UserError(f"Cannot merge {names[0]} with {name}: {mismatch}. Merge models of one base.")

    def combined(*leaves: Float[Array, "..."]) -> Float[Array, "..."]:
        terms = [
            factor * jnp.asarray(leaf, jnp.float32) for factor, leaf in zip(factors, leaves, strict=True)
        ]
        return sum(terms[1:], terms[0]).astype(leaves[0].dtype)

    params = jax.tree.map(combined, *(model.params for model in models))
    card = merged_card([model.card for model in models], method)
    return replace(like, config=models[0].config, params=params, card=card)


def _mismatch(first: LanguageModel, second: LanguageModel) -> str | None:
    """The first difference that makes the two models' weights mean different things."""
    if first.tokenizer.fingerprint != second.tokenizer.fingerprint:
        ours, theirs = _pieces(first.tokenizer), _pieces(second.tokenizer)
        if len(ours) != len(theirs):
            return f"their tokenizers have {len(ours):,} and {len(theirs):,} entries"
        for id in sorted(ours | theirs):
            if ours.get(id) != theirs.get(id):
                return f"their tokenizers differ, and id {id:,} is {ours.get(id)!r} and {theirs.get(id)!r}"
    one, other = _architecture(first), _architecture(second)
    for key in one | other:
        if one.get(key) != other.get(key):
            return f"{key} is {one.get(key, 'absent')} in one and {other.get(key, 'absent')} in the other"
    return None


def _pieces(tokenizer: Tokenizer) -> dict[int, str]:
    return {id: piece for piece, id in tokenizer.to_hugging_face().pipeline.get_vocab().items()}


def _architecture(model: LanguageModel) -> dict[str, object]:
    """Shapes by path, and the settings that equal shapes could hide, such as the heads or RoPE's base."""
    shapes = {path: leaf.shape for path, leaf in flatten_dict(model.params, sep="/").items()}
    by_layer = [layer.model_dump(exclude=NOT_COMPARED) for layer in model.config.layer_configs]
    settings = {key: [layer[key] for layer in by_layer] for key in by_layer[0]}
    return shapes | {
        f"model.{key}": each[0] if each.count(each[0]) == len(each) else each
        for key, each in settings.items()
    }
