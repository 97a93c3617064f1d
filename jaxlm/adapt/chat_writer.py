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
        """The share that is sound, of its replies in its own words to a few sentences.

        A fluent model often gives a bare sentence back too, so echoes count only if they leave few replies.
        """
        chats = self._replies(self.sentences[:TRIAL_PROMPTS], REPLY_TOKENS)
        own = sum(not echoes(each.reply, each.prompt) for each in chats)
        return sum(map(bool, self._if_sound(chats))) / max(own, len(chats) / 4)

    def chats(self, tokens: int) -> Iterator[Exchange]:
        """It asks about each sentence, and answers. In place of an unsound question, it gets the sentence.

        `tokens` is about how many will be taken, so that the last batch wastes few.
        """
        at_once = min(MOST_AT_ONCE, max(TRIAL_PROMPTS, tokens // REPLY_TOKENS // 4))
        name = "the same language" if self.language == UNKNOWN_LANGUAGE else language_name(self.language)
        for start in range(0, len(self.sentences), at_once):
            texts = self.sentences[start : start + at_once]
            requests = [QUESTION.format(language=name, text=text) for text in texts]
            questions = self._if_sound(self._replies(requests, QUESTION_TOKENS))
            prompts = [
                question.reply if question and question.ends else text
                for question, text in zip(questions, texts, strict=True)
            ]
            # Sampled, since training on greedy replies makes a model surer than it should be.
            replies = self._replies(prompts, REPLY_TOKENS, temperature=1, seed=start)
            yield from filter(None, self._if_sound(replies))

    def _replies(
        self, prompts: Sequence[str], most_tokens: int, temperature: float = 0, seed: int = 0
    ) -> list[Exchange]:
        settings = GenerationConfig(max_new_tokens=most_tokens, temperature=temperature, seed=seed)
        return reply_to(self.model, prompts, settings, self.deterministic)

    def _if_sound(self, chats: Sequence[Exchange]) -> list[Exchange | None]:
        """The chats, with None for each whose reply is in another language, loops or echoes."""
        replies = [each.reply for each in chats]
        is_right = in_language(replies, self.sentences[:KNOWN_SENTENCES], self.language, Identifier())
        return [
            chat if right and not (loops(chat.reply) or echoes(chat.reply, chat.prompt)) else None
            for chat, right in zip(chats, is_right, strict=True)
        ]
