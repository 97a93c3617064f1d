"""`jaxlm generate`: continue prompts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from jaxlm.cli.models import Dtype, DtypeOption, MeshOption, ModelArgument, TrustCodeFlag, load_model
from jaxlm.cli.output import JsonFlag, print_json, printable
from jaxlm.errors import UserError

if TYPE_CHECKING:
    from jaxlm.generate import Drafter, GenerationConfig

MaxNewTokens = Annotated[int, Option(help="The most tokens in a reply.")]
Temperature = Annotated[float, Option(help="0 is greedy.")]
TopK = Annotated[int, Option(help="Sample among this many of the likeliest tokens. 0 keeps all.")]
TopP = Annotated[float, Option(help="Sample among the likeliest tokens that hold this much probability.")]
MinP = Annotated[float, Option(help="Sample among tokens at least this share as likely as the likeliest.")]
RepetitionPenalty = Annotated[float, Option(help="Above 1, makes tokens seen so far less likely.")]
Seed = Annotated[int, Option(help="The same seed gives the same samples.")]
Stop = Annotated[list[str] | None, Option(help="A string that ends a reply. Repeats.")]
EndIds = Annotated[list[int] | None, Option("--end-id", help="In place of the model's end ids. Repeats.")]
ContextLimit = Annotated[int | None, Option(help="The most tokens to read. [default: the model's context]")]
Draft = Annotated[
    str | None,
    Option(
        metavar="ngram|MODEL",
        help="Speculative decoding: the same tokens in fewer passes, with drafts from the text's own "
        "n-grams or from a small model with the same tokenizer.",
    ),
]
DraftTokens = Annotated[
    int | None, Option(help="Drafts in each pass. [default: 7 n-gram, or 4 from a model]")
]


def command(
    arguments: Context,
    model: ModelArgument,
    prompts: Annotated[list[str], Argument(help="Texts to continue, as one batch.")],
    max_new_tokens: MaxNewTokens = 64,
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    min_p: MinP = 0.0,
    repetition_penalty: RepetitionPenalty = 1.0,
    seed: Seed = 0,
    stop: Stop = None,
    end_ids: EndIds = None,
    context: ContextLimit = None,
    draft: Draft = None,
    draft_tokens: DraftTokens = None,
    dtype: DtypeOption = None,
    mesh: MeshOption = None,
    trust_code: TrustCodeFlag = False,
    json: JsonFlag = False,
) -> None:
    """Continue each prompt. With --json, also give ids, log-probabilities and why each reply ended."""
    from jaxlm.generate import generate
    from jaxlm.progress import console
    from jaxlm.tokenizers import well_formed

    for number, prompt in enumerate(prompts, 1):
        if well_formed(prompt) != prompt:
            raise UserError(f"Prompt {number} is not UTF-8. Convert it, with iconv say.")
    config = generation_config(arguments)
    drafter = load_drafter(draft, draft_tokens, dtype, trust_code, mesh)
    loaded = load_model(model, dtype, trust_code, mesh)
    with streaming(prompts[0], silent=json) as show:
        result = generate(
            loaded,
            prompts,
            config,
            drafter=drafter,
            on_text=lambda row, text: show(text) if row == 0 else None,
        )
    if json:
        return print_json(
            {
                "completions": [asdict(completion) for completion in result.completions],
                "seconds_to_first_token": result.seconds_to_first_token,
                "tokens_per_second": result.tokens_per_second,
            }
        )
    for prompt, completion in zip(prompts[1:], result.completions[1:], strict=True):
        print("\n" + printable(prompt + completion.text), flush=True)
    if any(completion.finish_reason == "context" for completion in result.completions):
        console.print(f"Stopped early: the context of {config.context_of(loaded):,} tokens is full.")


def generation_config(arguments: Context) -> "GenerationConfig":
    """From the command's options, which are named as its fields are."""
    from jaxlm.generate import GenerationConfig
    from jaxlm.progress import console

    given = {name: arguments.params[name] for name in GenerationConfig.model_fields}
    config = GenerationConfig.parse({name: value for name, value in given.items() if value not in (None, ())})
    if config.temperature == 0 and (config.top_k > 1 or config.top_p < 1 or config.min_p > 0):
        console.print(
            "Temperature 0 is greedy, so the filters change nothing. Add --temperature 1 to sample."
        )
    return config


def load_drafter(
    draft: str | None, tokens: int | None, dtype: Dtype | None, trust_code: bool, mesh: str | None
) -> "Drafter | None":
    from jaxlm.generate import Drafter

    if draft is None:
        if tokens is not None:
            raise UserError("--draft-tokens needs drafts. Add --draft ngram, or --draft with a small model.")
        return None
    is_ngram = draft.lower().replace("-", "") in ("ngram", "ngrams")
    return Drafter(None if is_ngram else load_model(draft, dtype, trust_code, mesh), tokens)


@contextmanager
def streaming(opening: str = "", silent: bool = False) -> Iterator[Callable[[str], None]]:
    """Yield a function that prints text as it comes. A spinner turns until the first of it."""
    from jaxlm.progress import console

    started = False

    def show(text: str) -> None:
        nonlocal started
        if not silent:
            spinner.stop()
            print(printable(text if started else opening + text), end="", flush=True)
            started = True

    with console.status("Generating. A new shape is compiled once, then kept on disk.") as spinner:
        yield show
        show("\n")
