"""Training a tokenizer of each kind. The same text always gives the same tokenizer."""

import json
from collections.abc import Mapping, Sequence

import regex
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from jaxlm.errors import UserError
from jaxlm.progress import console
from jaxlm.tokenizers.byte_level import BOS, EOS, UNK, byte_level, start_each_text
from jaxlm.tokenizers.extend import extend_tokenizer
from jaxlm.tokenizers.hugging_face import HuggingFaceTokenizer
from jaxlm.tokenizers.patterns import SPLITS
from jaxlm.tokenizers.protocol import Tokenizer
from jaxlm.tokenizers.text import Stream, character_counts

_LETTER = "\\p{L}\\p{M}\u200c\u200d"  # marks and joiners belong to their word
# Chinese has no spaces to cut at, so each Han character stands for a word, as in BERT.
WORD_PATTERN = rf"(?:(?!\p{{Han}})[{_LETTER}\p{{N}}])+|\S"
BYTE_ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
SMALLEST_BYTE_LEVEL = 258


def train_bpe(texts: Stream, vocab_size: int, pattern: str) -> HuggingFaceTokenizer:
    require_size(vocab_size, SMALLEST_BYTE_LEVEL)
    pipeline = byte_level(models.BPE(), *SPLITS[pattern])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[BOS, EOS],
        initial_alphabet=BYTE_ALPHABET,
        show_progress=console.is_terminal,
    )
    pipeline.train_from_iterator(texts(), trainer)
    return finish(pipeline)


def train_parity_bpe(
    texts: Mapping[str, Stream], parallel: Mapping[str, Sequence[str]], vocab_size: int, pattern: str
) -> HuggingFaceTokenizer:
    """Parity-aware BPE: each merge is for the language that needs most tokens for the `parallel` lines."""
    require_size(vocab_size, SMALLEST_BYTE_LEVEL)
    pipeline = byte_level(models.BPE(), *SPLITS[pattern])
    trainer = trainers.ParityBpeTrainer(
        num_merges=vocab_size - SMALLEST_BYTE_LEVEL,
        special_tokens=[BOS, EOS],
        initial_alphabet=BYTE_ALPHABET,
        show_progress=console.is_terminal,
    )
    trainer.train_from_iterator(
        pipeline,
        train_iterators=[iter(stream()) for stream in texts.values()],
        dev_iterators=[iter(parallel[language]) for language in texts],
    )
    return finish(pipeline)


def train_char_bpe(texts: Stream, vocab_size: int, pattern: str) -> Tokenizer:
    """Character-level BPE over bytes: bytes join only within a character, and then whole characters join."""
    base = train_bpe(list, min(vocab_size, SMALLEST_BYTE_LEVEL), pattern)
    return extend_tokenizer(base, texts, vocab_size, sample=False) if vocab_size > base.vocab_size else base


def train_unigram(texts: Stream, vocab_size: int, pattern: str) -> HuggingFaceTokenizer:
    """A unigram model over bytes, so that nothing is unknown and Chinese needs no room for its alphabet."""
    require_size(vocab_size, SMALLEST_BYTE_LEVEL)
    pipeline = byte_level(models.Unigram(), *SPLITS[pattern])
    trainer = trainers.UnigramTrainer(
        vocab_size=vocab_size,
        initial_alphabet=BYTE_ALPHABET,
        max_piece_length=24,
        show_progress=console.is_terminal,
    )
    pipeline.train_from_iterator(texts(), trainer)
    scores = dict(json.loads(pipeline.to_str())["model"]["vocab"])
    # The trainer sums in hash order, and scores unused bytes in that order too, a ten-thousandth apart.
    floor = round(min(scores.values()), 3) + 0.03
    scores = {piece: round(max(score, floor), 3) for piece, score in scores.items()}
    longer = sorted((piece for piece in scores if len(piece) > 1), key=lambda piece: (-scores[piece], piece))
    pieces = [(piece, scores[piece]) for piece in BYTE_ALPHABET + longer]
    pipeline.model = models.Unigram([(BOS, 0.0), (EOS, 0.0), *pieces][:vocab_size], None, False)
    return finish(pipeline)


def train_wordpiece(texts: Stream, vocab_size: int) -> HuggingFaceTokenizer:
    """WordPiece with BERT's control tokens and framing. Single characters take at most 3/4 of the entries."""
    roles = {f"{role.lower()}_token": f"[{role}]" for role in ("PAD", "UNK", "CLS", "SEP", "MASK")}
    require_size(vocab_size, len(roles) + 3)
    letters: list[str] = []
    continuations: list[str] = []
    for letter in character_counts(texts()):
        if (
            not letter.isspace()
            and len(letters) + len(continuations) + 2 <= (vocab_size - len(roles)) * 3 // 4
        ):
            letters.append(letter)
            continuations += [f"##{letter}"] if regex.fullmatch(WORD_PATTERN, letter * 2) else []
    learner = _by_words(models.WordPiece())
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        # Left to itself the trainer numbers the continuations in hash order, and breaks ties by number.
        special_tokens=[*roles.values(), *letters, *continuations],
        initial_alphabet=letters,
        limit_alphabet=len(letters),
        show_progress=console.is_terminal,
    )
    learner.train_from_iterator(texts(), trainer)
    vocabulary = learner.get_vocab(with_added_tokens=False)
    pipeline = _by_words(models.WordPiece(vocabulary, unk_token="[UNK]"))
    pipeline.decoder = decoders.WordPiece(cleanup=False)
    pipeline.post_processor = processors.BertProcessing(
        ("[SEP]", vocabulary["[SEP]"]), ("[CLS]", vocabulary["[CLS]"])
    )
    return HuggingFaceTokenizer(pipeline, roles)


def train_word(texts: Stream, vocab_size: int) -> HuggingFaceTokenizer:
    require_size(vocab_size, 4)
    pipeline = _by_words(models.WordLevel(unk_token=UNK))
    trainer = trainers.WordLevelTrainer(
        vocab_size=vocab_size, special_tokens=[BOS, EOS, UNK], show_progress=console.is_terminal
    )
    pipeline.train_from_iterator(texts(), trainer)
    return finish(pipeline, unk_token=UNK)


def train_char(texts: Stream, vocab_size: int | None) -> HuggingFaceTokenizer:
    """A vocabulary of the commonest characters, in code point order."""
    require_size(vocab_size or 4, 4)
    characters = sorted(list(character_counts(texts()))[: vocab_size - 3 if vocab_size else None])
    vocabulary = {token: id for id, token in enumerate([BOS, EOS, UNK, *characters])}
    pipeline = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token=UNK))
    pipeline.decoder = decoders.Fuse()
    return finish(pipeline, unk_token=UNK)


def finish(pipeline: tokenizers.Tokenizer, **roles: str) -> HuggingFaceTokenizer:
    pipeline.post_processor = start_each_text(BOS, pipeline.get_vocab()[BOS])
    return HuggingFaceTokenizer(pipeline, {"bos_token": BOS, "eos_token": EOS, **roles})


def require_size(vocab_size: int, smallest: int) -> None:
    if vocab_size < smallest:
        raise UserError(
            f"A vocabulary of {vocab_size:,} is too small for this tokenizer. Give at least {smallest:,}."
        )


def _by_words(model: models.Model) -> tokenizers.Tokenizer:
    pipeline = tokenizers.Tokenizer(model)
    pipeline.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(WORD_PATTERN), "removed", invert=True)
    return pipeline
