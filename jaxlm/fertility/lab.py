"""Everything that a fertility report shows, from a config or from loaded text and tokenizers."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from jaxlm.config import SHIPPED as SHIPPED_CONFIGS
from jaxlm.config import read_toml
from jaxlm.corpus.parallel import ParallelCorpus, UnalignedCorpus, load_corpus
from jaxlm.errors import UserError
from jaxlm.fertility.chinese import ChineseGap, chinese_gaps
from jaxlm.fertility.config import FertilityConfig, LabConfig
from jaxlm.fertility.measure import measure_fertility
from jaxlm.fertility.results import Fertility
from jaxlm.fertility.vocabulary import VocabularyAudit, audit_vocabulary
from jaxlm.progress import track
from jaxlm.tokenizers import Tokenizer, load_tokenizer, token_labels, well_formed

EXAMPLE_CHARACTERS, MAX_EXAMPLE_CHARACTERS = 70, 300

SHIPPED = SHIPPED_CONFIGS / "fertility"


@dataclass(frozen=True)
class Example:
    language: str
    text: str
    tokens: dict[str, list[str]]
    """The line's tokens, by tokenizer."""


@dataclass(frozen=True)
class Lab:
    fertility: Fertility
    chinese: list[ChineseGap]
    vocabularies: list[VocabularyAudit]
    examples: list[Example]
    unreachable: dict[str, str] = field(default_factory=dict)
    """Why each optional tokenizer that is missing could not be loaded."""

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        return content.pop("fertility") | content | {"config": self.fertility.config.model_dump()}


def run_lab(config: LabConfig, workers: int | None = None) -> Lab:
    tokenizers, unreachable = {}, {}
    required = _by_name(config.tokenizers)
    for name, spec in track(
        _by_name([*config.tokenizers, *config.optional_tokenizers]).items(), "Loading tokenizers"
    ):
        try:
            tokenizers[name] = load_tokenizer(spec)
        except UserError as error:
            if name in required:
                raise
            unreachable[name] = str(error)
    if unreachable and not tokenizers:
        raise UserError(f"None of the tokenizers loads. The first: {next(iter(unreachable.values()))}")
    reading = config.model_dump(
        include={"encoding", "reference", "parallel", "text_field", "language", "format"}
    )
    corpus = load_corpus(config.corpus, config.languages, **reading)
    return replace(examine(corpus, tokenizers, config, workers), unreachable=unreachable)


def _by_name(entries: Sequence[str]) -> dict[str, str]:
    """Parse `NAME=TOKENIZER` entries, unless a file is called just that."""
    specs: dict[str, str] = {}
    for entry in entries:
        short = re.fullmatch(r"([^=/]*[^=/\s])\s*=\s*(\S.*)", entry)
        name, spec = short.groups() if short and not os.path.exists(entry) else (entry, entry)
        if specs.setdefault(name, spec) != spec:
            raise UserError(f"{specs[name]} and {spec} are both called {name}. Give each a name of its own.")
    return specs


def examine(
    corpus: ParallelCorpus | UnalignedCorpus,
    tokenizers: Mapping[str, Tokenizer],
    config: FertilityConfig | None = None,
    workers: int | None = None,
) -> Lab:
    fertility = measure_fertility(corpus, tokenizers, config, workers)
    return Lab(
        fertility,
        chinese_gaps(corpus, tokenizers, config, workers) if isinstance(corpus, ParallelCorpus) else [],
        [audit_vocabulary(name, tokenizer) for name, tokenizer in tokenizers.items()],
        [_example(corpus, language, fertility.reference, tokenizers) for language in corpus.lines],
    )


def _example(
    corpus: ParallelCorpus | UnalignedCorpus,
    language: str,
    reference: str | None,
    tokenizers: Mapping[str, Tokenizer],
) -> Example:
    """An example line of a handy length. In parallel text it is the same for every language."""
    aligned = isinstance(corpus, ParallelCorpus)
    guide = corpus.lines[(reference or next(iter(corpus.lines))) if aligned else language]
    index = min(range(min(len(guide), 1000)), key=lambda index: abs(len(guide[index]) - EXAMPLE_CHARACTERS))
    text = well_formed(corpus.lines[language][index][:MAX_EXAMPLE_CHARACTERS])
    tokens = {name: token_labels(tokenizer, tokenizer.encode(text)) for name, tokenizer in tokenizers.items()}
    return Example(language, text, tokens)


def read_lab_config(config: str | Path | None, **overrides: Any) -> LabConfig:
    """Read a TOML file or a shipped config. Overrides that are None leave its values alone."""
    settings = {}
    if config is not None:
        paths = [path for path in (Path(config).expanduser(), SHIPPED / f"{config}.toml") if path.is_file()]
        if not paths:
            names = ", ".join(sorted(path.stem for path in SHIPPED.glob("*.toml")))
            raise UserError(f"There is no config at {config}. Give a TOML file's path, or one of: {names}.")
        settings = read_toml(paths[0])
    return LabConfig.parse(settings | {key: value for key, value in overrides.items() if value is not None})
