"""Chats that a model writes about a corpus's sentences, filtered by the measures of replies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxlm.adapt.exchanges import Exchange, reply_to
from jaxlm.corpus import Identifier
from jaxlm.evaluate.reply_checks import echoes, in_language, loops
from jaxlm.generate import GenerationConfig
from jaxlm.languages import UNKNOWN_LANGUAGE, language_name
from jaxlm.model import LanguageModel

TRIAL_PROMPTS, MOST_AT_ONCE, KNOWN_SENTENCES = 16, 128, 200
QUESTION_TOKENS, REPLY_TOKENS = 48, 128
QUESTION = "Write one short question in {language} that this sentence answers. Write nothing else.\n\n{text}"


@dataclass(frozen=True)
class ChatWriter:
    model: LanguageModel
    language: str
    sentences: Sequence[str]
    """Of the corpus, in that language."""
    deterministic: bool = False

    def fluency(self) -> float:
        """The share of its replies to a few sentences that are sound."""
        replies = self._sound_replies(self.sentences[:TRIAL_PROMPTS], REPLY_TOKENS)
        return sum(map(bool, replies)) / len(replies)

    def chats(self, tokens: int) -> Iterator[Exchange]:
        """It asks about each sentence, and answers. In place of an unsound question, it gets the sentence.

        `tokens` is about how many will be taken, so that the last batch wastes few.
        """
        at_once = min(MOST_AT_ONCE, max(TRIAL_PROMPTS, tokens // REPLY_TOKENS // 4))
        name = "the same language" if self.language == UNKNOWN_LANGUAGE else language_name(self.language)
        for start in range(0, len(self.sentences), at_once):
            texts = self.sentences[start : start + at_once]
            requests = [QUESTION.format(language=name, text=text) for text in texts]
            questions = self._sound_replies(requests, QUESTION_TOKENS)
            prompts = [
                question.reply if question and question.ends else text
                for question, text in zip(questions, texts, strict=True)
            ]
            yield from filter(None, self._sound_replies(prompts, REPLY_TOKENS))

    def _sound_replies(self, prompts: Sequence[str], most_tokens: int) -> list[Exchange | None]:
        """Greedy replies, with None for each that is in another language, loops or echoes."""
        chats = reply_to(
            self.model, prompts, GenerationConfig(max_new_tokens=most_tokens), self.deterministic
        )
        replies = [each.reply for each in chats]
        is_right = in_language(replies, self.sentences[:KNOWN_SENTENCES], self.language, Identifier())
        return [
            chat if right and not (loops(chat.reply) or echoes(chat.reply, chat.prompt)) else None
            for chat, right in zip(chats, is_right, strict=True)
        ]
