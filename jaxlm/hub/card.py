"""Model cards: the licence of one that is read, and the text of one that is written."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import langcodes
import yaml

from jaxlm.model import LanguageModel

CARD = "README.md"
LICENSE_KEYS = ("license", "license_name", "license_link")
INHERITED = ("base", "lineage", *LICENSE_KEYS)
"""The keys of a base's card that a run records."""
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)


def read_card(name: str | Path, folder: Path) -> dict[str, Any]:
    """What a model made from this checkpoint inherits: its name as the `base`, and its licence."""
    is_local = Path(name).expanduser().is_dir()
    stated = _front_matter(folder / CARD)
    card = {key: stated[key] for key in LICENSE_KEYS if isinstance(stated.get(key), str)}
    if not card.get("license_link", "://").count("://"):  # a file beside the card, which stays behind
        link = card.pop("license_link")
        card |= {} if is_local else {"license_link": f"https://huggingface.co/{name}/blob/main/{link}"}
    return card | {"base": folder.resolve().name if is_local else str(name)}


def _front_matter(path: Path) -> Mapping[str, Any]:
    try:
        found = _FRONT_MATTER.match(path.read_text(encoding="utf-8-sig"))
        stated = found and yaml.safe_load(found[1])
    except (OSError, ValueError, yaml.YAMLError):  # no card, or a broken one, keeps no model from loading
        return {}
    return stated if isinstance(stated, dict) else {}


def card_text(
    model: LanguageModel,
    name: str,
    architecture: str,
    library: str = "transformers",
    usage: str | None = None,
) -> str:
    """Markdown under the metadata that the Hugging Face hub reads."""
    card, is_chat = model.card, bool(model.tokenizer.chat_template)
    base, languages = card.get("base"), card.get("languages", {})
    metadata = {
        "library_name": library,
        "pipeline_tag": "text-generation",
        "base_model": base if base and "/" in base else None,
        "language": sorted({tag for code in languages if (tag := _language_tag(code))}),
        **{key: card.get(key) for key in LICENSE_KEYS},
        "tags": ["jaxlm"] + ["conversational"] * is_chat,
    }
    facts = {
        "Architecture": f"{architecture}, {model.parameter_count:,} parameters",
        "Base": base or ("none: trained from scratch" if card.get("training") else None),
        "Licence of the base": base and _license(card),
        "Training": card.get("training"),
        "Data": card.get("data"),
        "Languages": ", ".join(languages.values()),
    }
    stated = yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)
    parts = [
        f"---\n{stated}---",
        f"# {_escaped(name)}",
        "\n".join(f"- **{label}:** {_escaped(value)}" for label, value in facts.items() if value),
    ]
    if results := card.get("results"):
        parts += ["## Measured", _table(results), card.get("results_note", "")]
    given = '[{"role": "user", "content": "Hello"}]' if is_chat else '"Once upon a time"'
    call = f'generate = pipeline("text-generation", "path/to/this/folder")\nprint(generate({given}))'
    usage = usage or f"from transformers import pipeline\n\n{call}"
    parts += ["## Use", f"```python\n{usage}\n```"]
    return "\n\n".join(filter(None, parts)) + "\n"


def _license(card: Mapping[str, Any]) -> str:
    stated = [card.get("license_name") or card.get("license"), card.get("license_link")]
    return ", ".join(filter(None, stated)) or "not stated in its card. Look it up before you share this model"


def _language_tag(code: str) -> str | None:
    """The hub takes ISO 639 codes alone."""
    if not langcodes.tag_is_valid(tag := code.partition("_")[0]):
        return None
    return langcodes.Language.get(tag).prefer_macrolanguage().language


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    columns = [key for key in rows[0] if any(row[key] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([_escaped(row[key]) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(text: str) -> str:
    """Names of files and languages are users' text, and must not become markup."""
    return re.sub(r"[\\`*\[\]<>|]|(?<![^\W_])_", r"\\\g<0>", " ".join(text.split()))
