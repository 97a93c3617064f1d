"""Knowledge distillation from a teacher with the same tokenizer.

The forward KL is taken on the corpus (Hinton et al. 2015). The reverse KL is taken on the student's own
samples, which is on-policy distillation (Agarwal et al. 2024).
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field, PositiveFloat, PositiveInt

from jaxlm.data import Batch
from jaxlm.errors import UserError
from jaxlm.model import LanguageModel, ModelConfig, Params, cross_entropy, hidden_states, logits
from jaxlm.model.loss import hidden_and_records, loss_terms
from jaxlm.model.params import weights_fingerprint
from jaxlm.objectives.sampling import prompts_at, roll_out
from jaxlm.tokenizers import Tokenizer, new_token_pieces
from jaxlm.train.context import RunContext
from jaxlm.train.objective import Objective, Shard
from jaxlm.train.step import LossResult

LOGITS_AT_ONCE = 2**24
"""Of each model, on each device."""


@struct.dataclass
class Teacher:
    """Its weights are arguments of the step, and the rest is static."""

    params: Params
    config: ModelConfig = struct.field(pytree_node=False)
    vocab_size: int = struct.field(pytree_node=False)
    """The tokenizer's. Either model may have spare embeddings beyond it."""


class Distill(Objective):
    """(1 − `label_weight`) · T² · KL + `label_weight` · cross-entropy. Validation is plain cross-entropy."""

    reads_kernels = False

    teacher: str
    """A MODEL."""
    kl: Literal["forward", "reverse"] = "forward"
    """KL(teacher ‖ student) on the corpus, or KL(student ‖ teacher) on the student's samples."""
    label_weight: float = Field(default=0.0, ge=0, le=1)
    """The share of the loss that is cross-entropy on the corpus's own labels."""
    temperature: PositiveFloat = 1.0
    """T, which softens both distributions."""
    max_new_tokens: PositiveInt = 64
    """In each of the student's samples."""

    @property
    def on_policy(self) -> bool:  # type: ignore[override]
        return self.kl == "reverse"

    @property
    def method(self) -> str:
        return "on-policy distillation" if self.on_policy else "distillation"

    @property
    def validates_likelihood(self) -> bool:
        return True

    @property
    def teachers(self) -> tuple[str, ...]:
        return (self.teacher,)

    def check(self, run: RunContext) -> None:
        if run.has_pairs:
            raise UserError("Distillation takes text or chats, not preference pairs. Set objective.name=dpo.")
        if not _encode_alike(run.load_tokenizer(self.teacher), run.tokenizer):
            raise UserError(
                f"The teacher {self.teacher} has another tokenizer than the student. "
                "Choose a teacher of the base's family, or name the teacher's tokenizer in tokenizer.name."
            )

    def setup(self, run: RunContext) -> Teacher:
        teacher = run.load(self.teacher)
        if teacher.config.context < run.config.row_length:
            raise UserError(
                f"The teacher reads {teacher.config.context:,} tokens. Lower data.length, in a new --out."
            )
        weights = weights_fingerprint(teacher.params, mantissa_bits=7)
        if run.cached("teacher", lambda: {"weights": weights})["weights"] != weights:
            raise UserError(f"The teacher {self.teacher} has changed since the run began. Restore it.")
        vocab_size = min(run.tokenizer.vocab_size, teacher.config.vocab_dim)
        return Teacher(teacher.params, teacher.config, vocab_size)

    def batch(
        self, run: RunContext, step: int, shard: Shard, policy: LanguageModel | None
    ) -> tuple[Batch, Batch | None]:
        """The sequences for the KL, and those for the labels if they are others."""
        if policy is None:
            return run.batch(step, shard), None
        samples, _ = roll_out(run, policy, prompts_at(run, step), step, self.max_new_tokens)
        return samples, run.batch(step) if self.label_weight else None

    def validation(self, run: RunContext, held_out: Iterable[Batch]) -> Iterable[tuple[Batch, None]]:
        return ((batch, None) for batch in held_out)

    def loss(
        self, config: ModelConfig, params: Params, frozen: Teacher, batch: Any, key: PRNGKeyArray | None
    ) -> LossResult:
        taught, text = batch
        if key is None:
            return cross_entropy(config, params, taught)
        inputs = taught.inputs, taught.positions, taught.segment_ids
        student, recorded = hidden_and_records(config, params, *inputs, key)
        teacher, _ = hidden_states(frozen.config, frozen.params, *inputs)
        per_token = self._per_token(config, params, frozen, student, teacher, taught.labels)
        kl, labels = (jnp.sum(taught.weights * each, where=taught.weights != 0) for each in per_token)
        count, terms = taught.weights.sum(), loss_terms(recorded, taught.weights)
        if text is not None:  # its mean weighs as much as that of the samples, whatever their lengths
            total, text_count = cross_entropy(config, params, text, key)
            labels = total * count / jnp.maximum(text_count, 1)
        total = (1 - self.label_weight) * self.temperature**2 * kl + self.label_weight * labels
        return total + sum(terms.values()), count, {"kl": kl} | terms

    def _per_token(
        self,
        config: ModelConfig,
        params: Params,
        frozen: Teacher,
        student: Float[Array, "batch time width"],
        teacher: Float[Array, "batch time teacher_width"],
        labels: Array,
    ) -> tuple[Float[Array, "batch time"], Float[Array, "batch time"]]:
        """The KL and the cross-entropy. Logits are made for a few positions at a time, and never kept."""

        @jax.checkpoint
        def at_position(inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            student, teacher, labels = inputs
            ours = logits(config, params, student)
            theirs = logits(frozen.config, frozen.params, teacher)[:, : frozen.vocab_size]
            log_p = jax.nn.log_softmax(theirs / self.temperature)
            # Over all of the student's logits, so that it learns to give spare ids no probability.
            log_q = jax.nn.log_softmax(ours / self.temperature)[:, : frozen.vocab_size]
            if self.on_policy:
                log_p, log_q = jax.nn.log_softmax(log_q), log_p
            picked = jnp.take_along_axis(ours, labels[:, None], axis=1, mode="clip")[:, 0]
            return (jnp.exp(log_p) * (log_p - log_q)).sum(axis=1), jax.nn.logsumexp(ours, axis=1) - picked

        # Cut along time, so that a chunk stays spread over the devices.
        devices = max(1, jax.sharding.get_abstract_mesh().size)
        positions = max(1, devices * LOGITS_AT_ONCE // (len(labels) * config.vocab_dim))
        by_time = tuple(array.swapaxes(0, 1) for array in (student, teacher, labels))
        kl, cross = jax.lax.map(at_position, by_time, batch_size=min(positions, labels.shape[1]))
        return kl.T, cross.T


def _encode_alike(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether two tokenizers give the same ids, whatever files they came from."""
    with suppress(UserError):
        return first.vocab_size == second.vocab_size and not new_token_pieces(first, second)
    return False
