"""Model cards: what one that is read hands down, and the text of one that is written.

`LanguageModel.card` may hold the `LICENSE_KEYS`, and:
- `base`: the checkpoint that was first loaded;
- `source`: its `model_type` and the address of its `vision_tower`, where an export needs them;
- `lineage`: a `Stage` for each model of its history, oldest first and itself last;
- `training`, `data`, `languages` and `results`: about these very weights, if jaxlm made them;
- `weights`: the fingerprints of the weights that all this is true of.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import langcodes
import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError

from jaxlm.model import LanguageModel
from jaxlm.model.params import Params, weights_fingerprint
from jaxlm.unicode import well_formed

CARD = "README.md"
LICENSE_KEYS = ("license", "license_name", "license_link")
INHERITED = ("base", "source", "lineage", *LICENSE_KEYS)
"""The keys of a base's card that a run records."""
FLOAT32_MANTISSA, BFLOAT16_MANTISSA = 23, 7
_LINEAGE = "jaxlm_lineage"
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)

Card = Mapping[str, Any]


class Stage(BaseModel):
    """One model of a lineage. Of a published model, only the name is known."""

    name: str = ""
    parents: list[str] = []
    training: str = ""
    data: str = ""
    languages: dict[str, str] = {}
    """Their names, by code."""


def read_card(name: str | Path, folder: Path) -> dict[str, Any]:
    """A checkpoint's name, licence and lineage. Its scores are never taken on trust."""
    is_local = Path(name).expanduser().is_dir()
    stated = _front_matter(folder / CARD)
    card = {key: stated[key] for key in LICENSE_KEYS if isinstance(stated.get(key), str)}
    if not card.get("license_link", "://").count("://"):  # a file beside the card, which stays behind
        link = card.pop("license_link")
        card |= {} if is_local else {"license_link": f"https://huggingface.co/{name}/blob/main/{link}"}
    try:
        *earlier, own = TypeAdapter(list[Stage]).validate_python(stated.get(_LINEAGE) or [{}])
    except ValidationError:
        earlier, own = [], Stage()
    own.name = folder.resolve().name if is_local else str(name)
    return card | {"base": own.name, "lineage": _as_json([*earlier, own])}


def next_card(base: Card, stage: Stage) -> dict[str, Any]:
    """The card of a model that one more stage made from `base`. It has no scores."""
    earlier = _lineage(base)
    stage = stage.model_copy(update={"parents": stage.parents or [each.name for each in earlier[-1:]]})
    own = stage.model_dump(include={"training", "data", "languages"})
    return (
        {key: base[key] for key in INHERITED if key in base} | own | {"lineage": _as_json([*earlier, stage])}
    )


def merged_card(cards: Sequence[Card], how: str) -> dict[str, Any]:
    """The card of a merge, such as "an average". It keeps every parent's lineage, and no scores."""
    lineages = list(map(_lineage, cards))
    stages = {stage.model_dump_json(): stage for lineage in lineages for stage in lineage}
    shared = {key: cards[0][key] for key in INHERITED if all(key in card for card in cards)}
    shared = {key: value for key, value in shared.items() if all(card[key] == value for card in cards)}
    parents = [lineage[-1].name for lineage in lineages if lineage]
    stage = Stage(name="the merge", parents=parents, training=f"merged, as {how}")
    return next_card(shared | {"lineage": _as_json(list(stages.values()))}, stage)


def bind_card(model: LanguageModel) -> LanguageModel:
    """Tie the card to the weights that the model has now. Rounding them to bfloat16 keeps the tie."""
    fingerprints = [_fingerprint(model.params, bits) for bits in (FLOAT32_MANTISSA, BFLOAT16_MANTISSA)]
    return replace(model, card={**model.card, "weights": fingerprints})


def card_text(
    model: LanguageModel,
    name: str,
    architecture: str,
    library: str = "transformers",
    usage: str | None = None,
) -> str:
    """Markdown under the metadata that the Hugging Face hub reads."""
    card, is_chat = _true_card(model), bool(model.tokenizer.chat_template)
    *earlier, own = lineage = _lineage(card)
    own.name = name
    languages = {code: language for stage in lineage for code, language in stage.languages.items()}
    # PEFT takes `base_model` for the very model that an adapter fits.
    published = _published(own, [] if library == "peft" else earlier)
    metadata = {
        "library_name": library,
        "pipeline_tag": "text-generation",
        "base_model": published[0] if len(published) == 1 else published,
        "language": sorted(set(filter(None, map(_language_tag, languages)))),
        **{key: card.get(key) for key in LICENSE_KEYS},
        "tags": ["jaxlm"] + ["conversational"] * is_chat,
    }
    facts = {
        "Architecture": f"{architecture}, {model.parameter_count:,} parameters",
        "Base": ", ".join(own.parents) or ("none: trained from scratch" if own.training else None),
        "Licence of the base": earlier and _license(card),
        "Training": own.training,
        "Data": own.data,
        "Languages": ", ".join(languages.values()),
    }
    stated = yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)
    parts = [
        f"---\n{stated}{_LINEAGE}: {_inert_json(_as_json(lineage))}\n---",
        f"# {_escaped(name)}",
        "\n".join(f"- **{label}:** {_escaped(value)}" for label, value in facts.items() if value),
    ]
    if len(earlier) > 1 or any(stage.training for stage in earlier):
        parts += ["## Lineage", _table(list(map(_lineage_row, lineage)))]
    results = card.get("results")
    if results:
        before = [f"Before is {_escaped(parent)}, from which this stage started." for parent in own.parents]
        parts += ["## Measured", _table(results), " ".join([*before, card.get("results_note", "")])]
    given = '[{"role": "user", "content": "Hello"}]' if is_chat else '"Once upon a time"'
    call = f'generate = pipeline("text-generation", "path/to/this/folder")\nprint(generate({given}))'
    usage = usage or f"from transformers import pipeline\n\n{call}"
    parts += ["## Use", f"```python\n{usage}\n```"]
    return "\n\n".join(parts) + "\n"


def _true_card(model: LanguageModel) -> Card:
    """The model's card, with a last stage that is about the weights it has now."""
    card = model.card
    if "weights" in card and _fingerprint(model.params, FLOAT32_MANTISSA) not in card["weights"]:
        return next_card(card, Stage(training="its weights were changed in Python, and not measured since"))
    if "training" in card:
        return card
    return next_card(card, Stage(data=card.get("data", "")))  # a checkpoint that was only loaded


def _fingerprint(params: Params, mantissa_bits: int) -> dict[str, str]:
    """Layer by layer, so that one small program serves them all and loading stays quick."""
    return {name: weights_fingerprint({"part": part}, mantissa_bits) for name, part in params.items()}


def _lineage(card: Card) -> list[Stage]:
    named = [{"name": card["base"]}] if card.get("base") else []
    return [Stage(**stage) for stage in card.get("lineage") or named]


def _published(stage: Stage, earlier: Sequence[Stage]) -> list[str]:
    """A stage's nearest ancestors that are on the hub. Only a hub id has a slash."""
    wanted = list(stage.parents)
    for ancestor in reversed(earlier):
        if "/" not in ancestor.name and ancestor.name in wanted:
            wanted += ancestor.parents
    return [name for name in dict.fromkeys(wanted) if "/" in name]


def _as_json(lineage: Sequence[Stage]) -> list[dict[str, Any]]:
    return [stage.model_dump(exclude_defaults=True) for stage in lineage]


def _lineage_row(stage: Stage) -> dict[str, str]:
    return {
        "Model": stage.name,
        "From": ", ".join(stage.parents),
        "Training": stage.training,
        "Data": stage.data,
        "Languages": ", ".join(stage.languages.values()),
    }


def _front_matter(path: Path) -> Mapping[str, Any]:
    try:
        found = _FRONT_MATTER.match(path.read_text(encoding="utf-8-sig"))
        stated = found and yaml.safe_load(found[1])
    except (OSError, ValueError, yaml.YAMLError):  # a missing or broken card must not stop a model loading
        return {}
    return stated if isinstance(stated, dict) else {}


def _license(card: Card) -> str:
    stated = [card.get("license_name") or card.get("license"), card.get("license_link")]
    return ", ".join(filter(None, stated)) or "not stated here. Look it up before you share this model"


def _language_tag(code: str) -> str | None:
    """The ISO 639 code, which is all that the hub takes."""
    tag = code.partition("_")[0]
    if not langcodes.tag_is_valid(tag):
        return None
    return langcodes.Language.get(tag).prefer_macrolanguage().language


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    columns = [key for key in rows[0] if any(row[key] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([_escaped(row[key]) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(text: str) -> str:
    """Escape users' text, so that it becomes no markup, entity, mathematics or link."""
    special = r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|(?<=www)\."
    return re.sub(special, r"\\\g<0>", " ".join(well_formed(text).split()))


def _inert_json(value: Any) -> str:
    """One line of YAML that stays text even where a viewer renders the metadata as Markdown."""
    text = well_formed(json.dumps(value, ensure_ascii=False))
    special = "[<>&`*~$()\x7f-\x9f\u2028\u2029\ufffe\uffff]"
    return re.sub(special, lambda match: f"\\u{ord(match[0]):04x}", text)
