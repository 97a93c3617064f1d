"""The base: the model that a run starts from."""

from contextlib import suppress
from dataclasses import dataclass, replace

from jaxlm.adapt.control_tokens import control_pieces, untrained_controls
from jaxlm.adapt.exchanges import is_chat_model
from jaxlm.adapt.extension import fit_extension
from jaxlm.adapt.vocabulary import grow_vocabulary
from jaxlm.config import Trust, require_trust
from jaxlm.errors import UserError
from jaxlm.model import LanguageModel, Params
from jaxlm.model.params import weights_fingerprint
from jaxlm.progress import console, stage
from jaxlm.run.config import RunConfig
from jaxlm.run.folder import SHIPPED, Base, RunFolder
from jaxlm.run.identity import settings_identity
from jaxlm.run.loading import checkpoint_step, find_run, find_weights, load
from jaxlm.tokenizers import new_token_pieces
from jaxlm.train.context import RunContext
from jaxlm.train.freezing import quantize_frozen

STATE_DEPENDS_ON = (
    "optimizer.name",
    "optimizer.interpolation",
    "adapt.freeze",
    "adapt.unfreeze",
    "adapt.frozen_bits",
    "adapt.lora_",
    "model.vocab_size",
    "model.attention",
    "model.block",
    "model.parts.",
)


class BaseUnavailable(UserError):
    """A run that has checkpoints of its own finds its base gone or changed."""


@dataclass
class LazyBase:
    """Call it for the base's model, which stays in memory until `release`."""

    config: RunConfig
    trust_code: Trust
    origin: Base
    is_needed: bool
    """False once the run has a checkpoint. The base may then be gone, since runs prune their checkpoints."""
    address: str | None = None
    """Where the base will stay, if the run's checkpoints may leave their frozen weights to it."""
    _model: LanguageModel | None = None
    _is_gone: bool = False

    def __call__(self) -> LanguageModel:
        if self._model is None and not self._is_gone:
            with suppress(UserError):
                model = load_base(self.config, self.trust_code)
                self._model = model if weights_fingerprint(model.params) == self.origin.weights else None
            if self._model is None:
                self._is_gone = True
                console.print(
                    f"Warning: {self.config.base} is gone or has changed, so it cannot be read again."
                )
        if self._model is None:
            raise BaseUnavailable(
                f"A file made from {self.config.base} is gone or damaged. Restore it, or the base."
            )
        return self._model

    def for_training(self, frozen: frozenset[str]) -> LanguageModel:
        """The base that the adapters start from, which `adapt.frozen_bits` quantises."""
        model, bits = self(), self.config.adapt.frozen_bits
        if not bits:
            return model
        config = model.config.model_copy(update={"dtype": self.config.model.dtype})
        return replace(model, config=config, params=quantize_frozen(model.params, frozen, bits))

    def release(self) -> None:
        self._model = None


def open_base(config: RunConfig, folder: RunFolder, trust_code: Trust) -> LazyBase | None:
    """Load and describe the base, unless the run in `folder` has its own checkpoint and so knows it."""
    if config.base is None:
        return None
    record = folder.read_record() if folder.checkpoints().steps and folder.is_run else None
    if record and record.base and record.config.base == config.base:
        require_trust(record.base.model.user_code, trusted_code(config, trust_code), config.base)
        return LazyBase(config, trust_code, record.base, is_needed=False)
    # Before the base is read, since its own run may go on meanwhile.
    borrows = config.adapt.lora_rank and not config.optimizer.from_base
    address = lasting_address(config.base, required=bool(config.adapt.frozen_bits)) if borrows else None
    with stage("Loading the base"):
        model = load_base(config, trust_code)
        return LazyBase(config, trust_code, describe_base(model, config), True, address, model)


def load_base(config: RunConfig, trust_code: Trust) -> LanguageModel:
    """The base in float32, and offloaded if the run quantises it. A branch takes its trunk's last step."""
    name = str(config.base)
    if config.optimizer.from_base:
        trunk, checkpoint = _trunk(config)
        name = f"{trunk}/checkpoints/{checkpoint_step(trunk, checkpoint)}"
    trusted, offload = trusted_code(config, trust_code), bool(config.adapt.frozen_bits)
    return load(name, dtype="float32", mesh=config.mesh, trust_code=trusted, offload=offload)


def trusted_code(config: RunConfig, trust_code: Trust) -> Trust:
    """The code that a base may import: what is trusted, and what the user's own config names."""
    return trust_code is True or (*(trust_code or ()), *config.model.user_code)


def describe_base(base: LanguageModel, config: RunConfig) -> Base:
    """What the run records of its base."""
    found = find_run(str(config.base))
    step = checkpoint_step(*_trunk(config)) if config.optimizer.from_base else 0
    return Base(
        model=base.config,
        weights=weights_fingerprint(base.params),
        tokenizer_size=base.tokenizer.vocab_size,
        step=step,
        untrained=untrained_controls(base),
        is_chat_model=is_chat_model(base),
        run=str(found[0]) if found else None,
        store=found[0].read_record().store if found else None,
    )


def first_weights(run: RunContext, base: LazyBase, frozen: frozenset[str]) -> Params:
    """The base's weights, with embeddings for new tokens, and fitted to those if the config says so."""
    config, model = run.config, base.for_training(frozen)
    params, pieces = model.params, new_token_pieces(model.tokenizer, run.tokenizer)
    started = pieces | control_pieces(model.tokenizer, run.tokenizer, base.origin.untrained)
    if started or config.model.vocab_size != model.config.vocab_size:
        params = grow_vocabulary(params, started, config.model.vocab_dim)
    if not config.model.tied_head and "head" not in params:
        params = params | {"head": params["embedding"]}
    if not (config.adapt.fit_tokens and pieces):
        return params
    # The base's own layers, since the user's parts have no weights yet.
    shared = config.model.model_dump(include={"vocab_size", "dtype", "remat"})
    body = model.config.model_copy(update=shared | {"tied_head": False})
    return fit_extension(run, body, params, frozen, pieces)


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
    found = find_run(str(config.base))
    if not found:
        raise UserError(
            f"{config.base} is no run, and has no optimiser's state. Leave optimizer.from_base out."
        )
    if found[1] == SHIPPED:
        raise UserError(
            f"Shipped weights have no optimiser's state. Branch from {found[0]}/checkpoints/best."
        )
    return found


def lasting_address(base: str, required: bool = False) -> str | None:
    """A MODEL that will go on naming the base's very weights, unless someone removes them."""
    found = find_run(base)
    if not found:
        return base
    run, (source, step) = found[0], find_weights(*found)
    name = SHIPPED if source.folder == SHIPPED else step
    config, checkpoints = run.read_record().config, run.checkpoints()
    is_finished = checkpoints.steps[-1] == config.train.steps or run.place.exists("result.json")
    if config.adapt.lora_rank:
        reason = "is a LoRA run, whose merged weights may round otherwise on another machine"
    elif not (is_finished or checkpoints.is_permanent(step)):
        reason = f"is unfinished, and may prune step {step:,}"
    else:
        return f"{run}/checkpoints/{name}"
    if required:
        raise UserError(
            f"With adapt.frozen_bits, only the base keeps the unquantised weights, and {run} {reason}. "
            "Export it, and name the export as the base."
        )
    console.print(f"The base {run} {reason}. So this run's checkpoints hold the frozen weights too.")
    return None
