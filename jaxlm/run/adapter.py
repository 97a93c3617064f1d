"""Export what a LoRA run adds to its base, as a PEFT adapter."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from jaxlm.errors import UserError
from jaxlm.hub import peft, save
from jaxlm.hub.destination import require_empty
from jaxlm.hub.files import ADAPTER_CONFIG, CONFIG, fetch
from jaxlm.hub.gguf.read import is_gguf
from jaxlm.hub.settings import refuse_own_code
from jaxlm.model import ModelConfig
from jaxlm.model.config import ADJUSTABLE, HOW_COMPUTED
from jaxlm.model.lora import adapted_layers, lora_scale, merge_adapters
from jaxlm.model.params import VOCABULARY_TABLES
from jaxlm.run.borrowing import addresses
from jaxlm.run.folder import RunRecord
from jaxlm.run.loading import find_run, load_run
from jaxlm.train.freezing import frozen_names

IN_BASES_CONFIG = (
    ADJUSTABLE
    - HOW_COMPUTED
    - {*("vocab_size", "context", "dropout", "init_std", "dtype", "balancing_weight")}
)
"""The settings that a run may change, and that PEFT takes from the base."""


def export_adapter(model: str | Path, folder: str | Path, dtype: str = "float32") -> dict[str, Any]:
    """Write a LoRA run or checkpoint to a new or empty folder. Returns adapter_config.json."""
    folder = Path(folder).expanduser().resolve()
    if dtype not in save.DTYPES:
        raise UserError(f"Cannot export an adapter as {dtype}. Choose {' or '.join(save.DTYPES)}.")
    require_empty(folder)
    run, checkpoint = find_run(model) or (None, None)
    record = run.read_record() if run else None
    if not (run and record and record.base and record.config.adapt.lora_rank):
        raise UserError(f"{model} is no run with a base and adapt.lora_rank, so it has no adapter to export.")
    first, adapt = _trunk_record(record), record.config.adapt
    _require_bases_architecture(record.config.model, first)

    loaded, borrowed = load_run(run, checkpoint, "float32")
    flat, merged = flatten_dict(loaded.params, sep="/"), merge_adapters(loaded.params, adapt, donate=True)
    factors = {
        f"{layer}/kernel": (np.asarray(flat[f"{layer}/lora_a"]), np.asarray(flat[f"{layer}/lora_b"]))
        for layer in adapted_layers(flat)
    }
    if borrowed:
        base, unchanged = borrowed.addresses[0], set(borrowed.names)
    else:
        base, unchanged = addresses(str(first.config.base), run)[0], set(frozen_names(loaded.params, adapt))
        if first.config.tokenizer or first.config.chat.template or _has_other_tables(first):
            unchanged -= set(VOCABULARY_TABLES)
    changed = flatten_dict(merged, sep="/").keys() - unchanged
    if "head" in changed:  # the base's may be tied, and the two tables grow together
        changed.add("embedding")
    name = base if _is_whole_checkpoint(base) else None
    return peft.export_adapter(
        replace(loaded, params=merged), factors, lora_scale(adapt), changed, name, folder, dtype
    )


def _is_whole_checkpoint(base: str) -> bool:
    """Whether PEFT can take it as a base: not a run, a GGUF file or another adapter."""
    if find_run(base) or is_gguf(base):
        return False
    with suppress(UserError):  # it need not be at hand
        return not (fetch(base, [CONFIG, ADAPTER_CONFIG]) / ADAPTER_CONFIG).exists()
    return True


def _trunk_record(record: RunRecord) -> RunRecord:
    """The run that made the adapters. With `optimizer.from_base`, later runs go on training them."""
    while record.first_step:
        found = find_run(str(record.config.base))
        if not found:
            raise UserError(f"The run branched from {record.config.base}, which is not here. Restore it.")
        record = found[0].read_record()
    return record


def _require_bases_architecture(model: ModelConfig, first: RunRecord) -> None:
    refuse_own_code(model)
    if not first.base:
        raise UserError("The adapters were trained beside random weights. Export the whole model.")
    for key in sorted(IN_BASES_CONFIG):
        if getattr(model, key) != getattr(first.base.model, key):
            raise UserError(f"The run changed model.{key}, which an adapter cannot. Export the whole model.")


def _has_other_tables(record: RunRecord) -> bool:
    ours, theirs = record.config.model, record.base and record.base.model
    return not theirs or (ours.vocab_size, ours.tied_head) != (theirs.vocab_size, theirs.tied_head)
