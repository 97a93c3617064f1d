"""Everything that a fertility report shows, from a config or from loaded text and tokenizers."""

import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from jaxlm.config import SHIPPED as SHIPPED_CONFIGS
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
    """By tokenizer."""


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
    for name in track(dict.fromkeys([*config.tokenizers, *config.optional_tokenizers]), "Loading tokenizers"):
        try:
            tokenizers[name] = load_tokenizer(name)
        except UserError as error:
            if name in config.tokenizers:
                raise
            unreachable[name] = str(error)
    if unreachable and not tokenizers:
        raise UserError(f"None of the tokenizers loads. The first: {next(iter(unreachable.values()))}")
    corpus = load_corpus(config.corpus, config.languages, config.encoding, config.reference, config.parallel)
    return replace(examine(corpus, tokenizers, config, workers), unreachable=unreachable)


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
    """A line of a handy length: in parallel text, the same one for every language."""
    aligned = isinstance(corpus, ParallelCorpus)
    guide = corpus.lines[(reference or next(iter(corpus.lines))) if aligned else language]
    index = min(range(min(len(guide), 1000)), key=lambda index: abs(len(guide[index]) - EXAMPLE_CHARACTERS))
    text = well_formed(corpus.lines[language][index][:MAX_EXAMPLE_CHARACTERS])
    tokens = {name: token_labels(tokenizer, tokenizer.encode(text)) for name, tokenizer in tokenizers.items()}
    return Example(language, text, tokens)


def read_lab_config(config: str | Path | None, **overrides: Any) -> LabConfig:
    """A TOML file or a shipped config's name. Overrides that are None leave its values alone."""
    settings = {}
    if config is not None:
        if not (paths := [path for path in (Path(config), SHIPPED / f"{config}.toml") if path.is_file()]):
            names = ", ".join(sorted(path.stem for path in SHIPPED.glob("*.toml")))
            raise UserError(f"There is no config at {config}. Give a TOML file's path, or one of: {names}.")
        try:
            settings = tomllib.loads(paths[0].read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise UserError(f"{config} is not UTF-8 TOML ({error}). Mend it; strings need quotes.") from error
    return LabConfig.parse(settings | {key: value for key, value in overrides.items() if value is not None})
