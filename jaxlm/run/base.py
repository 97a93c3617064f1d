"""The model that a run goes on from."""

from jaxlm.adapt.control_tokens import control_pieces, untrained_controls
from jaxlm.adapt.extension import Streams, fit_extension, token_counts
from jaxlm.adapt.vocabulary import grow_vocabulary
from jaxlm.config import Trust
from jaxlm.errors import UserError
from jaxlm.model import LanguageModel, Params
from jaxlm.model.params import weights_fingerprint
from jaxlm.progress import console
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import Base, RunFolder
from jaxlm.run.identity import settings_identity
from jaxlm.run.loading import checkpoint_step, find_run, load
from jaxlm.run.plan import Plan
from jaxlm.tokenizers import new_token_pieces, start_id

STATE_DEPENDS_ON = (
    "optimizer.name",
    "optimizer.interpolation",
    "adapt.freeze",
    "adapt.unfreeze",
    "adapt.lora_",
    "model.vocab_size",
    "model.attention",
    "model.block",
    "model.parts.",
)


def load_base(config: RunConfig, trust_code: Trust) -> LanguageModel:
    """In float32, as training holds it."""
    return load(
        str(config.base), dtype="float32", mesh=config.mesh, trust_code=trusted_code(config, trust_code)
    )


def trusted_code(config: RunConfig, trust_code: Trust) -> Trust:
    """A base may also name whatever the user's own config does."""
    return trust_code is True or (*(trust_code or ()), *config.model.user_code)


def describe_base(base: LanguageModel, config: RunConfig) -> Base:
    step = checkpoint_step(*_trunk(config)) if config.optimizer.from_base else 0
    return Base(
        model=base.config,
        weights=weights_fingerprint(base.params),
        tokenizer_size=base.tokenizer.vocab_size,
        step=step,
        untrained=untrained_controls(base),
    )


def first_weights(plan: Plan, base: LanguageModel, origin: Base, frozen: frozenset[str]) -> Params:
    config, params = plan.config, base.params
    pieces = new_token_pieces(base.tokenizer, plan.tokenizer)
    started = pieces | control_pieces(base.tokenizer, plan.tokenizer, origin.untrained)
    if started or config.model.vocab_size != base.config.vocab_size:
        params = grow_vocabulary(params, started, config.model.vocab_dim)
    if not config.model.tied_head and "head" not in params:
        params = params | {"head": params["embedding"]}
    if not (config.adapt.fit_tokens and pieces):
        return params
    # The base's own layers, since the user's parts have no weights yet.
    shared = config.model.model_dump(include={"vocab_size", "dtype", "remat"})
    body = base.config.model_copy(update=shared | {"tied_head": False})
    streams, start = mixture_streams(plan), start_id(plan.tokenizer) or 0
    return fit_extension(body, params, frozen, pieces, streams, start, config.adapt, config.train.seed)


def base_tokens_per_token(plan: Plan, base: LanguageModel) -> float:
    """How many tokens the base needs for each that the run draws."""
    counts = token_counts(mixture_streams(plan), plan.tokenizer.vocab_size)
    pieces = new_token_pieces(base.tokenizer, plan.tokenizer)
    return float(1 + sum(counts[id] * (len(parts) - 1) for id, parts in pieces.items()) / counts.sum())


def mixture_streams(plan: Plan) -> Streams:
    shares = zip(plan.mixture.sources, plan.mixture.shares(1), strict=True)
    return [(source.documents.tokens, share.share) for source, share in shares if share.share]


def trunk_with_state(config: RunConfig, step: int) -> RunFolder:
    """For `optimizer.from_base`: the base's run, if its optimiser's state at `step` fits this config."""
    trunk, _ = _trunk(config)
    theirs, ours = settings_identity(trunk.read_record().config), settings_identity(config)
    for key in theirs | ours:
        if key.startswith(STATE_DEPENDS_ON) and theirs.get(key) != ours.get(key):
            raise UserError(
                f"{key} is {theirs.get(key)} in {trunk}, and its optimiser's state depends on that. "
                "Set the same, or leave optimizer.from_base out."
            )
    if config.train.steps <= step:
        raise UserError(
            f"With optimizer.from_base, steps count on from {step:,}. Raise train.steps above that."
        )
    return trunk


def _trunk(config: RunConfig) -> tuple[RunFolder, str | None]:
    if not (found := find_run(str(config.base))):
        raise UserError(
            f"{config.base} is no run, and has no optimiser's state. Leave optimizer.from_base out."
        )
    return found


def lasting_address(base: str) -> str | None:
    """A MODEL that will go on naming the base's very weights, unless someone removes them."""
    if not (found := find_run(base)):
        return base
    run, step = found[0], checkpoint_step(*found)
    config, checkpoints = run.read_record().config, run.checkpoints()
    if config.adapt.lora_rank:
        reason = "is a LoRA run, whose merged weights may round otherwise on another machine"
    elif checkpoints.steps[-1] < config.train.steps and not checkpoints.is_permanent(step):
        reason = f"is unfinished, and may prune step {step:,}"
    else:
        return f"{run}/checkpoints/{step}"
    console.print(f"The base {run} {reason}. So this run's checkpoints hold the frozen weights too.")
    return None
