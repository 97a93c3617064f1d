"""Write docs/configs.md from the config classes."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from jaxlm.config import Config
from jaxlm.model.part_configs import PartConfig, Parts
from jaxlm.run.config import RunConfig
from jaxlm.studies.study import StudyConfig

PAGE = Path(__file__).parents[1] / "docs" / "configs.md"
INTRODUCTION = """<!-- Written by scripts/document_configs.py. Change the config classes first. -->
# Configs

A config is a TOML file. `jaxlm config` lists those that ship, and `jaxlm config starter` prints one
with comments.

- `extends = "NAME"` starts from another config: a shipped one, or a path relative to this file.
- `section.key=value` on the command line overrides both. An empty value, as in `tokenizer=`,
  unsets a key or a section.
- Choosing another `tokenizer.name`, `kind` or `extend` drops the settings that belonged to the old one.
- A run with a `base` has [defaults of its own](adapting.md#defaults-with-a-base). Of `train.steps`, `tokens`
  and `epochs`, the one given last is used.
- Other paths start from the working directory, and may hold `$VARIABLES`.
- An unknown key is an error that suggests the right one.
- [`[sweep]`](studies.md#sweeps) varies any of these keys.
"""


def section_of(annotation: object) -> type[Config] | None:
    kinds = () if get_origin(annotation) is dict else (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Config)), None)


def choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices(part)]


def listed_choices(annotation: object) -> str:
    """Nothing for a lone word such as `auto`, which stands beside numbers and is in the description."""
    options = choices(annotation) + ["true", "false"] * (bool in get_args(annotation))
    words = ", ".join(f"`{option}`" for option in options)
    return f" One of {words}." if len(choices(annotation)) > 1 else ""


def describe(name: str, config: type[Config]) -> str:
    if config is Parts:  # every role has the same keys
        return describe(f"{name}.ROLE", PartConfig) + f"\nROLE is one of {', '.join(Parts.model_fields)}.\n"
    rows, sections = [], []
    for key, field in config.model_fields.items():
        if section := section_of(field.annotation):
            sections.append(describe(f"{name}.{key}".lstrip("."), section))
            continue
        assert field.description, f"{name}.{key} needs a docstring"
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = "" if default is None else f"`{json.dumps(default, default=str)}`"
        shown = "required" if field.is_required() else shown
        meaning = " ".join(field.description.split()) + listed_choices(field.annotation)
        rows.append(f"| `{key}` | {shown} | {meaning} |\n")
    heading = f"`[{name}]`" if name else "At the top"
    about = f"{' '.join(config.__doc__.split())}\n\n" if name and config.__doc__ else ""
    return f"\n## {heading}\n\n{about}| Key | Default | Meaning |\n|---|---|---|\n{''.join(rows + sections)}"


def page() -> str:
    return INTRODUCTION + describe("", RunConfig) + describe("study", StudyConfig)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
