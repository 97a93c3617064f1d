"""The log-probability of a continuation after a context, given as text or as ids."""

from collections.abc import Iterator, Sequence

from jaxlm.errors import UserError
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.log_probs import LESS_MEMORY, Reach, Score, for_scoring, score_tokens, window_of
from jaxlm.evaluate.prefix_cache import Request, families, schedule, score_shared
from jaxlm.generate.prefix import shared_length
from jaxlm.kernels.memory import out_of_memory_says
from jaxlm.model import LanguageModel, can_rewind
from jaxlm.progress import progress_bar
from jaxlm.storage import fingerprint
from jaxlm.tokenizers import Tokenizer, start_id

REQUESTS_PER_SAVE = 256
CACHE_OVERHEAD = 1.3  # a token costs more with the cache, as attention reads every slot

Text = str | Sequence[int]
Pair = tuple[Sequence[int], Sequence[int]]


@out_of_memory_says(LESS_MEMORY)
def score(
    model: LanguageModel,
    pairs: Sequence[str | tuple[Text, Text]],
    context: int | None = None,
    journal: Journal | None = None,
) -> list[Score]:
    """Score the second of each pair after the first. A string alone is scored after the start token.

    Text is framed as a prompt is, and ids are taken as they are. What pairs share is computed once.
    """
    if isinstance(pairs, str):
        raise UserError("score takes a list, of texts or of (context, continuation). Put the text in one.")
    requests = [_request(model, pair) for pair in pairs]
    context, journal = window_of(model, context), journal or Journal()
    keys = {request: fingerprint([request, context]) for request in requests}
    journal.add({key: Score(0.0, True) for request, key in keys.items() if request.given == len(request.ids)})
    left = [request for request, key in keys.items() if key not in journal.entries]
    with progress_bar("Scoring", len(keys), len(keys) - len(left)) as advance:
        for finished in _score_requests(for_scoring(model), left, context):
            journal.add({keys[request]: found for request, found in finished.items()})
            advance(len(finished))
    return [Score(*journal.entries[keys[request]]) for request in requests]


def document_start(tokenizer: Tokenizer) -> list[int]:
    start = start_id(tokenizer)
    if start is None:
        raise UserError("The tokenizer has no start or end token to open a document. Use one that has.")
    return [start]


def encode_choices(
    tokenizer: Tokenizer, start: list[int], context: str, choices: Sequence[str]
) -> list[Pair]:
    """Encode (context, choice) pairs: each text whole, as the model would meet it, and all cut at one place.

    The cut lies before any token that joins the context's end to a choice, so that choices compete fairly.
    """
    wholes = [start + tokenizer.encode(context + choice) for choice in choices]
    cut = shared_length(start + tokenizer.encode(context), *wholes)
    if cut == 0:
        return encode_choices(tokenizer, document_start(tokenizer), context, choices)
    return [(whole[:cut], whole[cut:]) for whole in wholes]


def prompt_start(model: LanguageModel) -> list[int]:
    return model.encode_prompt("") if model.adds_start else []


def _request(model: LanguageModel, pair: str | tuple[Text, Text]) -> Request:
    given, rest = ("", pair) if isinstance(pair, str) else pair
    if isinstance(given, str) and isinstance(rest, str):
        ((given, rest),) = encode_choices(model.tokenizer, prompt_start(model), given, [rest])
    given = model.encode_prompt(given) if isinstance(given, str) else given
    rest = model.tokenizer.encode(rest) if isinstance(rest, str) else rest
    if not len(given):
        raise UserError("Nothing predicts the first token of a sequence. Put the start token before it.")
    return Request(tuple(map(int, (*given, *rest))), len(given))


def _score_requests(
    model: LanguageModel, requests: Sequence[Request], context: int
) -> Iterator[dict[Request, Score]]:
    """Score through the KV cache where shared prefixes save work, and otherwise in packed batches."""
    packed = [request for request in requests if len(request.ids) > context + 1]
    rewinds = bool(requests) and can_rewind(model.config)  # a recurrent state cannot
    for family in families([request for request in requests if len(request.ids) <= context + 1]):
        plan = schedule(model.config, family)
        unshared = sum(len(request.ids) - 1 for request in family)
        if rewinds and CACHE_OVERHEAD * plan.tokens_computed < unshared:
            yield from score_shared(model, plan)
        else:
            packed += family
    for first in range(0, len(packed), REQUESTS_PER_SAVE):
        group = packed[first : first + REQUESTS_PER_SAVE]
        marked = [(ids, [place >= given for place in range(len(ids))]) for ids, given in group]
        found = score_tokens(model, marked, Reach(context, context))
        yield {request: tokens.total() for request, tokens in zip(group, found, strict=True)}
