"""`jaxlm chat`: talk to a model, a turn per line."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Context, Option

from jaxlm.cli import generate as options
from jaxlm.cli.models import DtypeOption, MeshOption, ModelArgument, TrustCodeFlag, load_model
from jaxlm.cli.output import print_json
from jaxlm.errors import UserError

if TYPE_CHECKING:
    from jaxlm.generate import Chat, GenerationConfig, Turn
    from jaxlm.model import LanguageModel

HELP = """\
/undo         take back the last turn
/edit N TEXT  send TEXT in place of turn N, and drop the turns after it
/drop         free the cache; the next turn computes everything again
/history      list the turns
/help, /quit"""
AS_STATED = "[default: the checkpoint's]"


def command(
    arguments: Context,
    model: ModelArgument,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    variable: Annotated[
        list[str] | None, Option(help="A template variable, as in enable_thinking=false. Repeats.")
    ] = None,
    max_new_tokens: options.MaxNewTokens = 256,
    temperature: Annotated[float | None, Option(help=f"0 is greedy. {AS_STATED}")] = None,
    top_k: Annotated[int | None, Option(help=f"Sample among this many tokens. {AS_STATED}")] = None,
    top_p: Annotated[float | None, Option(help=f"Sample within this much probability. {AS_STATED}")] = None,
    min_p: Annotated[float | None, Option(help=f"Sample above this share of the top. {AS_STATED}")] = None,
    repetition_penalty: Annotated[float | None, Option(help=f"Above 1, avoids repeats. {AS_STATED}")] = None,
    seed: options.Seed = 0,
    stop: options.Stop = None,
    end_ids: options.EndIds = None,
    context: options.ContextLimit = None,
    when_full: Annotated[
        Literal["forget", "error"], Option(help="On a full context, forget the oldest turns, or refuse.")
    ] = "forget",
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
    dtype: DtypeOption = None,
    mesh: MeshOption = None,
    trust_code: TrustCodeFlag = False,
    json: Annotated[bool, Option("--json", help="Print a line of JSON per turn, and nothing else.")] = False,
) -> None:
    """Chat in the model's own template, a turn per line of stdin. /help lists what else a line can do."""
    from jaxlm.generate import Chat
    from jaxlm.progress import console
    from jaxlm.tokenizers import ChatConfig

    variables = ChatConfig.from_options(None, variable).variables
    loaded = load_model(model, dtype, trust_code, mesh)
    config = _generation_config(arguments, loaded)
    drafter = options.load_drafter(draft, draft_tokens, dtype, trust_code, mesh)
    chat = Chat(loaded, config, system, when_full, drafter=drafter, variables=variables)
    if chat.model.tokenizer.chat_template is None:
        console.print("This model has no chat template, so turns are laid out as `user:` and `assistant:`.")
    typed = sys.stdin.isatty()
    if typed:
        console.print(HELP, style="dim")
    for line in _typed_lines() if typed and not json else _piped_lines():
        if line.strip() == "/quit":
            break
        try:
            chat = _handle_line(chat, line, json)
        except (UserError, KeyboardInterrupt) as error:
            if not typed:
                raise
            console.print(str(error) or "\nInterrupted. This turn is forgotten.")


def _generation_config(arguments: Context, model: "LanguageModel") -> "GenerationConfig":
    from jaxlm.generate.chat import sampling_defaults
    from jaxlm.progress import console

    unset = {
        name: value
        for name, value in sampling_defaults(model).items()
        if arguments.params[name] in (None, (), [])
    }
    if not (unset.get("temperature") or arguments.params["temperature"]):  # greedy, so filters do nothing
        unset = {name: unset[name] for name in unset.keys() & {"repetition_penalty", "stop"}}
    if unset:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in unset.items())
        console.print(f"The checkpoint's defaults: {flags}", style="dim")
    arguments.params.update(unset)
    return options.generation_config(arguments)


def _handle_line(chat: "Chat", line: str, json: bool) -> "Chat":
    from jaxlm.progress import console

    match line.split(maxsplit=2):
        case []:
            return chat
        case ["/undo"]:
            return chat.undo()
        case ["/drop"]:
            return chat.without_cache()
        case ["/help"]:
            console.print(HELP)
            return chat
        case ["/history"]:
            for count, turn in enumerate(chat.turns, 1):
                console.print(f"{count}> {turn.message}\n{turn.text}")
            return chat
        case ["/edit", number, message] if number.isdecimal():
            with options.streaming(silent=json) as show:
                chat = chat.edit(int(number), message, show)
        case ["/edit", *_]:
            raise UserError("/edit needs a turn's number and a message, as in `/edit 1 Hello`.")
        case _:
            with options.streaming(silent=json) as show:
                chat = chat.send(line, show)
    if json:
        print_json({"turn": len(chat.turns), **asdict(chat.turns[-1])})
    else:
        console.print(_statistics(len(chat.turns), chat.turns[-1]), style="dim")
    return chat


def _statistics(number: int, turn: "Turn") -> str:
    parts = (
        f"turn {number}",
        f"{turn.reused_tokens:,} tokens reused, {turn.computed_tokens:,} computed",
        f"cache {turn.cache_bytes / 1e6:,.1f} MB",
        f"first token {turn.seconds_to_first_token:.2f} s",
        turn.tokens_per_second and f"{turn.tokens_per_second:,.1f} tokens/s",
        turn.forward_passes < len(turn.ids) and f"{len(turn.ids) / turn.forward_passes:.1f} tokens a pass",
        {"length": "cut at --max-new-tokens", "context": "cut at the full context"}.get(turn.finish_reason),
        turn.forgotten_turns and f"turns up to {turn.forgotten_turns} forgotten",
    )
    return " · ".join(part for part in parts if part)


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401 (gives `input` line editing and history)

    with suppress(EOFError):
        while True:
            yield input("> ")


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise UserError(f"Line {number} of the input is not UTF-8. Convert it, with iconv say.") from None
