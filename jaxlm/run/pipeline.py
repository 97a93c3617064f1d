"""A run from end to end: plan, train, measure. Running it again does only what is left."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxlm.config import Trust, require_trust
from jaxlm.data import Batch
from jaxlm.errors import UserError
from jaxlm.model import LanguageModel, Params
from jaxlm.model.lora import attach_adapters, merge_adapters
from jaxlm.model.sharding import make_mesh
from jaxlm.progress import console
from jaxlm.run.base import (
    describe_base,
    first_weights,
    lasting_address,
    load_base,
    trunk_with_state,
    trusted_code,
)
from jaxlm.run.borrowing import addresses, shared_names, weights_fingerprint
from jaxlm.run.code import code_fingerprints
from jaxlm.run.config import RunConfig
from jaxlm.run.config_files import read_config
from jaxlm.run.divergence import batches_with_divergence
from jaxlm.run.folder import Base, RunFolder
from jaxlm.run.loading import with_borrowed
from jaxlm.run.measure import Measurer, in_float32
from jaxlm.run.plan import Plan, find_trunk, new_plan, resumed_plan, sibling_plan
from jaxlm.run.preferences import preference_batches, preference_objective
from jaxlm.run.rate import RATE_SEARCH, run_trials, with_rate
from jaxlm.run.replay import with_replay
from jaxlm.run.stores import LostStore
from jaxlm.run.summary import require_whole_logs, summarise_plan, summarise_training, with_bits_per_byte
from jaxlm.run.text import Text
from jaxlm.run.trackers import Tracker, import_tracker
from jaxlm.run.verdict import reply_scores, seconds_per_token, verdict
from jaxlm.storage import fingerprint
from jaxlm.train import Trainer
from jaxlm.train.checkpoints import Borrowed, Checkpoints
from jaxlm.train.hosts import first_host_first, from_first_host, is_first_host
from jaxlm.train.loop import train
from jaxlm.train.step import TrainState
from jaxlm.train.trainer import micro_batch_size
from jaxlm.train.tuning import explaining_memory, tune

Result = dict[str, Any]
PROFILE = "profile"


def run_config(
    config: RunConfig | str | Path,
    out: str | Path,
    overrides: Sequence[str] = (),
    *,
    trust_code: bool = False,
    prepared: str | Path | None = None,
    trackers: Sequence[Tracker] = (),
    on_plan: Callable[[Result], None] = lambda summary: None,
) -> Result:
    """Run a config in the folder `out`, or resume it there, and return what `result.json` holds.

    Runs that name the same `prepared` folder share cleaned text, tokenizers and token stores.
    `on_plan` receives the part of the result that is known before training. Every host calls this alike.
    """
    config = read_config(config, overrides, trust_code=trust_code)
    return Run(config, RunFolder(out), trust_code, prepared, trackers=trackers).complete(on_plan)


class Run:
    """The stages, in order. Making one checks what is quick to check, and writes nothing.

    A run `like` a plan takes its tokenizer and tokens, and reads no text.
    """

    plan: Plan
    measurer: Measurer
    trainer: Trainer
    measured_with: str
    """These four are set by `start`."""

    def __init__(
        self,
        config: RunConfig,
        folder: RunFolder,
        trust_code: Trust = False,
        prepared: str | Path | None = None,
        like: Plan | None = None,
        trackers: Sequence[Tracker] = (),
    ) -> None:
        self.config, self.folder, self.like, self.mesh = config, folder, like, make_mesh(config.mesh)
        micro_batch_size(config.train, self.mesh)
        self.trackers = [*trackers, *map(import_tracker, config.train.trackers if is_first_host() else ())]
        self.text = Text(config, str(prepared or folder.prepared))
        self.contents = like.record.contents if like else from_first_host(lambda: self.text.contents)
        self.trusted = trusted_code(config, trust_code)
        self.base = functools.cache(lambda: load_base(config, trust_code))
        self.needs_base = bool(config.base) and not self._has_left_its_base()
        borrows = self.needs_base and config.adapt.lora_rank and not config.optimizer.from_base
        # Settled before the base is read, since its run may go on meanwhile.
        self.lender = lasting_address(str(config.base)) if borrows else None
        # Described here, since all hosts must compute together and `start` takes them in turn.
        self.origin = self._describe_base()
        if self.origin:
            require_trust(self.origin.model.user_code, self.trusted, config.base)

    def complete(self, on_plan: Callable[[Result], None] = lambda summary: None) -> Result:
        with self.folder.claimed():
            try:
                first_host_first(self.start)
            except LostStore as lost:
                return {"run_dir": str(self.folder), **self.result_without_tokens(lost)}
            checkpoints = self.folder.checkpoints(self.config.train.keep_last)
            latest = self.resume_point(checkpoints)
            result = self.stored("result")
            if result is None or (not result.get("before") and self.measure_base()):
                self.plan = with_replay(self.plan, self.folder, self.base, lambda: self.text.test_texts)
                summary = summarise_plan(self.plan, self.trainer)
                on_plan(summary | {"premiums": self.measurer.premiums(self.plan.tokenizer)})
                before = self.measure_base()
                model = self.plan.with_weights(self.train(checkpoints, latest))
                found = summary | self.measure(model) | {"before": before}
                found |= {"verdict": self.judge(model, before, found), RATE_SEARCH: self.rate_search}
                result = from_first_host(lambda: self.finish(found))
        return {"run_dir": str(self.folder), **result}

    def start(self) -> None:
        """Plan. The folder becomes a run only when the whole config has proved sound."""
        if not (is_first_host() or self.folder.is_run):
            raise UserError(f"This host cannot see {self.folder}. Put --out on a shared disk or in a bucket.")
        self.plan = self._make_plan()
        config, self.measurer = self.plan.config, Measurer(self.plan)
        self.measured_with = fingerprint(
            [self.measurer.fingerprint, code_fingerprints(config.evaluate.custom)]
        )
        self.trainer = self._make_trainer(with_rate(config))
        if config.optimizer.from_base and self.needs_base:
            trunk_with_state(config, self.plan.record.first_step)
        if is_first_host():
            self.folder.start(self.plan.record, self.plan.tokenizer, self.plan.base_tokenizer)

    def resume_point(self, checkpoints: Checkpoints) -> int | None:
        """The last whole checkpoint. A result stands only if that is its step, and its logs are whole."""
        folder, latest = self.folder, checkpoints.latest_whole()

        def check() -> None:
            if latest == self.plan.config.train.steps:
                require_whole_logs(folder.logs, latest, folder.read_measurement("result"))
            elif folder.place.exists("result.json"):
                if latest is None:
                    raise UserError(
                        f"{folder} was finished, but its checkpoints are gone. "
                        "Restore them, or delete its result.json to train it again."
                    )
                console.print(f"{folder} was finished, but lacks its last checkpoint. Its result is void.")
                folder.forget_results()

        from_first_host(check)
        return latest

    def stored(self, name: str) -> Result | None:
        """An earlier result, unless the config or the user's code now asks for other measurements."""
        result = from_first_host(lambda: self.folder.read_measurement(name))
        return result if result and result.get("measured_with") == self.measured_with else None

    def result_without_tokens(self, lost: LostStore) -> Result:
        """A finished run whose store is lost cannot be measured again, but keeps the result that it has."""
        folder, config = self.folder, self.config
        if jax.process_count() > 1 or not (result := folder.read_measurement("result")):
            raise lost
        last = folder.read_latest_config()
        premium_on = {"premium_on": config.evaluate.premium_on or last.evaluate.premium_on}
        steps = config.train.steps if "steps" in config.train.model_fields_set else last.train.steps
        asked = config.evaluate.model_copy(update=premium_on), config.generate, steps
        if asked != (last.evaluate, last.generate, folder.checkpoints().latest_whole()):
            raise lost
        require_whole_logs(folder.logs, steps, result)
        console.print(f"The tokens of {folder} are gone, so this is its result as it was last measured.")
        return result

    def measure_base(self) -> Result | None:
        if not self.origin:
            return None
        if (before := self.stored("before")) is None and self._can_read_base():
            before = self.measure(self.base())
            from_first_host(lambda: self.folder.write_result(before, "before"))
        return before

    def train(self, checkpoints: Checkpoints, latest: int | None) -> Params:
        config = self.plan.config
        if latest == config.train.steps:
            self.base.cache_clear()
            return self.weights_at(checkpoints, latest)
        earlier = None if latest is None else from_first_host(self.folder.logs.last_computed_on)
        pairs = self.plan.record.records == "pairs"
        self.trainer = tune(self.trainer, config.row_length, self.read_part, earlier, pairs)
        with explaining_memory(self.trainer):
            return merge_adapters(self._take_steps(checkpoints, latest).params, config.adapt)

    def weights_at(self, checkpoints: Checkpoints, step: int) -> Params:
        """Plain ones, from a checkpoint of this run."""
        params = checkpoints.restore_params(step, self.trainer.abstract_state.params)
        params, _ = self._with_borrowed(params, self.folder, checkpoints.borrowed_by(step))
        return merge_adapters(params, self.plan.config.adapt)

    def measure(self, model: LanguageModel) -> Result:
        replies = reply_scores(in_float32(model), self.plan) if self.origin else []
        return self.measurer.measure(model) | {"replies": replies, "measured_with": self.measured_with}

    def judge(self, model: LanguageModel, before: Result | None, after: Result) -> list[Result] | None:
        if not self.origin:
            return None
        return verdict(before, after, seconds_per_token(model, self.origin.model)) if before else []

    @functools.cached_property
    def read_part(self) -> Callable[[int, int, int], Batch]:
        def base() -> LanguageModel | None:
            return self.base() if self._can_read_base() else None

        return batches_with_divergence(self.plan, self.folder, base, self._branches_from)

    def _branches_from(self) -> RunFolder | None:
        return find_trunk(self.plan.config)

    @property
    def rate_search(self) -> Result | None:
        return from_first_host(lambda: self.folder.read_result(RATE_SEARCH))

    def finish(self, found: Result) -> Result:
        result = summarise_training(self.folder.logs, self.plan.record.first_step) | found
        self.folder.plot_loss()
        if self.origin:
            self.folder.write_page(result)
        self.folder.write_result(result)
        return result

    def _has_left_its_base(self) -> bool:
        """Then the base is not read. It may be gone, since an earlier run prunes its checkpoints."""
        folder = self.folder
        saved = folder.checkpoints().steps
        return bool(saved) and folder.is_run and folder.read_record().config.base == self.config.base

    def _can_read_base(self) -> bool:
        return self.needs_base or self._base_is_unchanged

    @functools.cached_property
    def _base_is_unchanged(self) -> bool:
        """A run that has left its base goes on without it."""
        with contextlib.suppress(UserError):
            if self.origin and weights_fingerprint(self.base().params) == self.origin.weights:
                return True
        console.print(f"Warning: {self.config.base} is gone or has changed, so it cannot be measured again.")
        return False

    def _describe_base(self) -> Base | None:
        if self.needs_base:
            return describe_base(self.base(), self.config)
        return self.folder.read_record().base if self.config.base else None

    def _make_plan(self) -> Plan:
        if self.like:
            return sibling_plan(self.like, self.config, self.folder)
        base = self.base() if self.needs_base else None
        if self.folder.is_run:
            return resumed_plan(self.text, self.folder, self.contents, base, self.origin)
        return new_plan(self.text, base, self.origin)

    def _take_steps(self, checkpoints: Checkpoints, latest: int | None) -> TrainState:
        folder, plan, trainer, config = self.folder, self.plan, self.trainer, self.plan.config
        state = self._first_state(checkpoints, latest)
        self.base.cache_clear()  # or its weights would take memory all through training

        profile = folder.path / PROFILE if config.train.profile and is_first_host() else None
        read_part: Callable[[int, int, int], Any] = self.read_part
        validation: Callable[[], Any] = functools.partial(plan.validation, trainer.micro_batch_size)
        if plan.record.records == "pairs":
            first_params = (
                attach_adapters(state.params, config.adapt, config.model) if latest is None else None
            )
            read_part, validation = preference_batches(plan, trainer, folder, first_params)
        if config.optimizer.learning_rate == "auto":
            if (search := self.rate_search) is None:
                if latest is not None:
                    raise UserError(
                        f"{folder}/{RATE_SEARCH}.json is gone. Restore it, or run in a new folder."
                    )
                search = run_trials(config, self._tuned_trainer, state, read_part, validation)
                from_first_host(lambda: folder.write_result(search, RATE_SEARCH))
            trainer = self._tuned_trainer(with_rate(config, search["learning_rate"]))
        log = with_bits_per_byte(folder.logs.write, plan)
        try:
            with folder.logs.writing(latest, config.model_dump(mode="json"), self.trackers):
                return train(trainer, state, read_part, validation, checkpoints, log, profile)
        finally:
            if profile:
                folder.place.publish(PROFILE)

    def _make_trainer(self, config: RunConfig) -> Trainer:
        objective = preference_objective(self.plan)
        return Trainer(config.model, config.optimizer, config.train, self.mesh, config.adapt, objective)

    def _tuned_trainer(self, config: RunConfig) -> Trainer:
        """For another rate or length, computed as this run's is."""
        tuned = self.trainer
        return self._make_trainer(config).settled(
            tuned.model.kernel, tuned.model.products, tuned.micro_batch_size
        )

    def _first_state(self, checkpoints: Checkpoints, latest: int | None) -> TrainState:
        plan, trainer = self.plan, self.trainer
        if latest is not None:
            console.print(f"Resuming {self.folder} at step {latest:,}.")
            if all(line["step"] < latest for line in self.folder.read_metrics()):
                console.print(f"Warning: {self.folder.logs} has lost lines, which its sums will lack.")
            return self._restore(self.folder, checkpoints, latest, checkpoints)
        if step := plan.record.first_step:
            trunk = trunk_with_state(plan.config, step)
            return self._restore(trunk, trunk.checkpoints(), step, checkpoints)
        if not self.origin:
            return trainer.init()
        params = first_weights(plan, self.base(), self.origin, trainer.frozen)
        if self.lender:
            names = shared_names(params, self.base().params, trainer.frozen)
            checkpoints.borrowed = Borrowed(addresses(self.lender, self.folder), self.origin.weights, names)
        return trainer.init(params)

    def _restore(self, folder: RunFolder, source: Checkpoints, step: int, later: Checkpoints) -> TrainState:
        """The `later` checkpoints leave out what this one does."""
        self.base.cache_clear()
        state = source.restore(step, self.trainer.abstract_state)
        params, borrowed = self._with_borrowed(state.params, folder, source.borrowed_by(step))
        later.borrowed = borrowed and borrowed._replace(
            addresses=addresses(borrowed.addresses[0], self.folder)
        )
        return state._replace(params=params)

    def _with_borrowed(
        self, params: Params, folder: RunFolder, borrowed: Borrowed | None
    ) -> tuple[Params, Borrowed | None]:
        like = self.trainer.abstract_state.params
        return with_borrowed(params, like, folder, borrowed, self.config.mesh, self.trusted)
