"""Filling in the settings that the base and the tokenizer decide."""

from jaxlm.errors import UserError
from jaxlm.model import ModelConfig, check_parts, new_parameters
from jaxlm.model.config import ADJUSTABLE, HOW_COMPUTED
from jaxlm.model.shapes import parameter_shapes
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import Base
from jaxlm.train import AdaptConfig


def resolve(config: RunConfig, vocab_size: int, base: Base | None, is_extended: bool = False) -> RunConfig:
    """Fill in the model and what LoRA unfreezes. `is_extended` says that there are new tokens to learn."""
    model = _model(config.model, vocab_size, base)
    for key, length in ("data.length", config.data.length), ("evaluate.context", config.evaluate.context):
        if length and length > model.context:
            raise UserError(f"{key}={length} is longer than model.context, {model.context}. Lower it.")
    config = config.model_copy(update={"model": model})
    if base is None:
        return config
    grows = config.tokenizer and (config.tokenizer.extend or vocab_size > base.model.vocab_dim)
    adapt = _adapt(config, base, has_new_tokens=bool(grows or is_extended))
    evaluate = config.evaluate
    if evaluate.premium_on is None:
        evaluate = evaluate.model_copy(update={"premium_on": "sample"})
    return config.model_copy(update={"adapt": adapt, "evaluate": evaluate})


def _model(config: ModelConfig, vocab_size: int, base: Base | None) -> ModelConfig:
    """The base's architecture, with the changes that its weights allow."""
    given = config.model_dump(exclude_unset=True)
    inherited = base.model.model_dump(exclude={"dtype", *HOW_COMPUTED}) if base else {}
    if not inherited.get("dropout"):  # left unset, so that the defaults for repeated text can choose it
        inherited.pop("dropout", None)
    fixed = inherited.keys() - ADJUSTABLE | (
        {"context"} if inherited.get("positions") == "learned" else set()
    )
    if given.get("tied_head") is False:  # a head can start as a copy of the embedding
        fixed -= {"tied_head"}
    if changed := [key for key in given if key in fixed and given[key] != inherited[key]]:
        raise UserError(
            f"model.{changed[0]} is {inherited[changed[0]]} in the base, and its weights depend on that. "
            "Leave the key out; data.length shortens the sequences."
        )
    if "parts" in given:
        given["parts"] = inherited.get("parts", {}) | given["parts"]
    needed = max(vocab_size, inherited.get("vocab_size", 0))
    model = ModelConfig.parse(inherited | given | {"vocab_size": given.get("vocab_size") or needed})
    if model.vocab_dim < needed:
        raise UserError(
            f"model.vocab_size must be at least {needed:,}, to hold every token. Or leave it out."
        )
    return check_parts(model)


def computes_as_base(model: ModelConfig, base: Base | None) -> bool:
    """Whether the base's weights give the base's results in this model."""
    ignored = {*HOW_COMPUTED, "dtype", "dropout", "tied_head", "vocab_size"}
    return base is not None and model.model_dump(exclude=ignored) == base.model.model_dump(exclude=ignored)


def _adapt(config: RunConfig, base: Base, has_new_tokens: bool) -> AdaptConfig:
    """With LoRA, unfreeze what the base never had: new tokens' embeddings and the user's new parts."""
    adapt = config.adapt
    if not adapt.lora_rank:
        return adapt
    tables = ("embedding",) if config.model.tied_head else ("embedding", "head")
    chosen = tables if has_new_tokens and adapt.unfreeze is None else adapt.unfreeze or ()
    unfreeze = tuple(dict.fromkeys([*chosen, *fresh_parameters(config.model, base)]))
    return adapt.model_copy(update={"unfreeze": unfreeze}) if unfreeze else adapt


def fresh_parameters(model: ModelConfig, base: Base) -> list[str]:
    """The parameters of the user's own parts that the base has no weights for. They start at random."""
    if not (model.user_code or base.model.user_code):
        return []
    grown = base.model.model_copy(update={"vocab_size": model.vocab_size, "tied_head": model.tied_head})
    return new_parameters(model, parameter_shapes(grown))
