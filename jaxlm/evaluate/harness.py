"""An adapter that lets lm-evaluation-harness score a `LanguageModel`. Needs the `harness` extra."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxlm.errors import UserError
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.log_probs import for_scoring
from jaxlm.evaluate.scoring import document_start, score
from jaxlm.generate import GenerationConfig, generate
from jaxlm.model import LanguageModel
from jaxlm.prepare import PrepareConfig
from jaxlm.progress import console, progress_bar
from jaxlm.storage import fingerprint
from jaxlm.tokenizers import encode_chat

# The harness passes prompts as strings, where a control token would look like text that spells it.
# So a chat travels as JSON between these marks, followed by the start of the reply.
CHAT_OPEN, CHAT_CLOSE = "\ufdd0", "\ufdd1"
THINK_END = "</think>"
REQUESTS_PER_SAVE = 1024  # with the harness's `use_cache`, a stopped run loses no more than this


class HarnessModel(LM):
    """Cuts, truncates and windows requests as the harness's own `hf` model does, so that figures compare.

    `batch_size` prompts generate at once. `max_length` lowers the model's context. `thinking` is the chat
    template's `enable_thinking`, and an answer is what follows `think_end`.
    """

    def __init__(
        self,
        model: LanguageModel,
        batch_size: int = 8,
        max_length: int | None = None,
        seed: int = 0,
        *,
        thinking: bool | None = None,
        think_end: str | None = None,
        journal: Journal | None = None,
    ) -> None:
        super().__init__()
        self.model, self.journal = for_scoring(model), journal or Journal()
        self.batch_size, self.seed = batch_size, seed
        self.max_length = min(max_length or model.config.context, model.config.context)
        self.thinking, self.think_end = thinking, think_end
        self.drops_system = False

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        if self.thinking:
            raise UserError("A model cannot think before a choice that is only scored. Turn thinking off.")
        results = [(0.0, False)] * len(requests)
        order = sorted(range(len(requests)), key=lambda index: requests[index].args)  # shared prefixes meet
        with progress_bar("Requests", len(order)) as advance:
            for first in range(0, len(order), REQUESTS_PER_SAVE):
                indices = order[first : first + REQUESTS_PER_SAVE]
                pairs = [self._encode_pair(*requests[index].args) for index in indices]
                scores = score(self.model, pairs, self.max_length, self.journal)
                for index, found in zip(indices, scores, strict=True):
                    results[index] = (found.log_prob, found.is_greedy)
                    self.cache_hook.add_partial("loglikelihood", requests[index].args, results[index])
                advance(len(indices))
        return results

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Each text's log-likelihood, in the harness's windows, which do not overlap."""
        (start,) = self._start()
        owners, pairs = [], []
        for index, request in enumerate(requests):
            ids = self.model.tokenizer.encode(request.args[0])
            for window in get_rolling_token_windows(ids, start, self.max_length, context_len=1):
                owners.append(index)
                pairs.append(make_disjoint_window(window))
        totals = [0.0] * len(requests)
        for index, found in zip(owners, score(self.model, pairs, self.max_length, self.journal), strict=True):
            totals[index] += found.log_prob
        return totals

    def generate_until(self, requests: list[Instance]) -> list[str]:
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            config = _generation_config(request.args[1])
            room = self.max_length - config.max_new_tokens
            if room < 1:
                raise UserError(
                    f"The task asks for {config.max_new_tokens:,} new tokens, which leave no room for a "
                    f"prompt in a context of {self.max_length:,}. Lower its max_gen_toks."
                )
            prompt = (self._encode(request.args[0]) or self._start())[-room:]
            groups[config, self._think_end(request.args[0])].append((index, prompt))

        texts = [""] * len(requests)
        with progress_bar("Generating", len(requests)) as advance:
            for (config, think_end), group in groups.items():
                group.sort(key=lambda entry: -len(entry[1]))
                for first in range(0, len(group), self.batch_size):
                    indices, prompts = zip(*group[first : first + self.batch_size], strict=True)
                    # A seed for each batch, or the repeats of a prompt would draw the same samples.
                    seed = int(fingerprint([self.seed, indices])[:8], 16)
                    answer = partial(self._answers, prompts, config, think_end, seed)
                    answers = self.journal.once([prompts, config.non_defaults(), think_end, seed], answer)
                    for index, text in zip(indices, answers, strict=True):
                        texts[index] = text
                        self.cache_hook.add_partial("generate_until", requests[index].args, text)
                    advance(len(indices))
        return texts

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without a generation prompt, the last message is a reply that the model goes on with."""
        messages = chat_history if add_generation_prompt else chat_history[:-1]
        begun = "" if add_generation_prompt else chat_history[-1]["content"]
        return CHAT_OPEN + json.dumps(messages) + CHAT_CLOSE + begun

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.model.tokenizer.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        return f"jaxlm-{self.model.tokenizer.fingerprint}"

    def _start(self) -> list[int]:
        return document_start(self.model.tokenizer)

    def _think_end(self, prompt: str) -> str | None:
        may_think = prompt.startswith(CHAT_OPEN) and self.thinking is not False
        marks_thoughts = self.thinking or THINK_END in (self.model.tokenizer.chat_template or "")
        return self.think_end or (THINK_END if may_think and marks_thoughts else None)

    def _answers(
        self, prompts: Sequence[list[int]], config: GenerationConfig, think_end: str | None, seed: int
    ) -> list[str]:
        """Stop strings apply to the answer alone: thoughts are full of blank lines."""
        tokenizer = self.model.tokenizer
        ends = [id for id in (*self.model.end_ids, tokenizer.eos_id) if id is not None]
        stop = () if think_end else config.stop
        answers = []
        for done in generate(self.model, prompts, config, seed=seed, end_ids=ends, stop=stop).completions:
            text = postprocess_generated_text(done.text, list(config.stop), think_end)
            for spelling, id in tokenizer.control_tokens.items():
                text = text.replace(spelling, "") if id in done.ids else text
            answers.append(text)
        return answers

    def _encode(self, text: str) -> list[int]:
        if text.startswith(CHAT_OPEN):
            messages, _, begun = text.removeprefix(CHAT_OPEN).partition(CHAT_CLOSE)
            return self._encode_chat(json.loads(messages)) + self.model.tokenizer.encode(begun)
        return self.model.encode_prompt(text) if text or self.model.adds_start else []

    def _encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        variables: dict[str, Any] = {} if self.thinking is None else {"enable_thinking": self.thinking}
        date = PrepareConfig().chat_date  # or a template that prints it would change the scores daily
        try:
            return encode_chat(self.model.tokenizer, messages, True, date=date, **variables).ids
        except UserError:
            without = [each for each in messages if each["role"] != "system"]
            if without == messages:
                raise
        ids = self._encode_chat(without)
        if not self.drops_system:
            console.print("The chat template has no system role, so the system prompt is left out.")
        self.drops_system = True
        return ids

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Encode a pair whole and then cut it. Spaces that end the context go with the continuation."""
        given = self._encode(context.rstrip())
        scored = self._encode(context + continuation)[len(given) :]
        if not scored:
            raise UserError(
                f"The continuation {continuation!r} has no token of its own after {context[-40:]!r}. "
                "Give the task a target_delimiter."
            )
        room = max(1, self.max_length + 1 - len(scored))
        return (given or self._start())[-room:], scored


def _generation_config(task_settings: dict[str, Any]) -> GenerationConfig:
    settings: dict[str, Any] = dict(normalize_gen_kwargs(task_settings))
    if settings.pop("num_beams", 1) != 1:
        raise UserError("The task asks for beam search, which jaxlm lacks. Set num_beams to 1.")
    settings.setdefault("temperature", float(settings["do_sample"]))
    del settings["do_sample"]
    settings["max_new_tokens"] = settings.pop("max_gen_toks")
    settings["stop"] = [stop for stop in settings.pop("until") if stop]
    return GenerationConfig.parse(settings)
