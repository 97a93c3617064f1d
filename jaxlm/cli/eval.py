"""`jaxlm eval`: bits per byte, pairs, tasks and wording, each with its interval."""

from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxlm.cli.eval_tables import print_card
from jaxlm.cli.models import Dtype, MeshOption, ModelArgument, TrustCodeFlag, load_model
from jaxlm.cli.output import JsonFlag, print_json, stdout
from jaxlm.cli.text_options import (
    Encoding,
    Format,
    PromptField,
    ResponseField,
    TextField,
    TextUnit,
    Unit,
    comma_list,
)

Many = list[str] | None


def command(
    model: ModelArgument,
    files: Annotated[
        Many,
        Argument(help="More models to rank, and then files, folders, globs or corpora such as ntrex128."),
    ] = None,
    against: Annotated[
        Many, Option(help="Another model, to score on the same items. Repeat it to rank.")
    ] = None,
    pairs: Annotated[Many, Option(help="A table of minimal pairs, with columns good and bad.")] = None,
    task: Annotated[
        Many,
        Option(
            help="xcopa, sib200, true-translation, next-sentence or translate, each with an optional :DATA; "
            "a multiple-choice table; or a task of lm-evaluation-harness. Give as many as you like."
        ),
    ] = None,
    replies: Annotated[
        Many,
        Option(help="A file of prompts: are the replies in their language, and do they end, loop or echo?"),
    ] = None,
    reply_tokens: Annotated[int | None, Option(min=1, help="The longest reply. [default: 256]")] = None,
    wording: Annotated[Many, Option(help="A corpus in two varieties, for the wording test.")] = None,
    terms: Annotated[
        str | None, Option(help="A table of terms for the wording test. [default: OpenCC's]")
    ] = None,
    varieties: Annotated[str, Option(help="Its two columns, as in British,American.")] = "",
    sentences_per_term: Annotated[int, Option(min=1, help="From each side, in the wording test.")] = 5,
    out: Annotated[Path | None, Option(help="Write a page, a figure, CSV and LaTeX in this folder.")] = None,
    languages: Annotated[str, Option(help="Take only these from a corpus or task, as in en,zh-TW.")] = "",
    source_language: Annotated[str, Option(help="What the translation tasks translate from.")] = "eng_Latn",
    shots: Annotated[
        int | None, Option("--shots", "--num-fewshot", min=0, help="Solved examples before each question.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Score only this many items of each task.")] = None,
    context: Annotated[int | None, Option(min=2, help="The sliding window. [default: the model's]")] = None,
    max_bytes: Annotated[int | None, Option(min=1, help="Score only this much of each row.")] = None,
    unit: TextUnit = Unit.document,
    encoding: Encoding = "utf-8",
    format: Format = None,
    text_field: TextField = "text",
    prompt_field: PromptField = "prompt",
    response_field: ResponseField = "response",
    include_path: Annotated[Many, Option(help="Harness: a folder of your own tasks.")] = None,
    chat_template: Annotated[
        bool | None,
        Option(
            "--chat-template/--no-chat-template",
            "--apply-chat-template",
            help="Ask as a chat. [default: your tables, but not the harness's tasks]",
        ),
    ] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    thinking: Annotated[bool | None, Option(help="The template's enable_thinking.")] = None,
    think_end: Annotated[str | None, Option(help="Harness: what ends a thought. [default: </think>]")] = None,
    generation: Annotated[
        str | None, Option("--generation", "--gen-kwargs", help="Harness: as in max_gen_toks=512.")
    ] = None,
    run_generated_code: Annotated[
        bool, Option("--run-generated-code", help="Harness: allow tasks that run the model's code.")
    ] = False,
    dtype: Annotated[Dtype, Option(help="Compute in this.")] = Dtype.float32,
    mesh: MeshOption = None,
    trust_code: TrustCodeFlag = False,
    json: JsonFlag = False,
) -> None:
    """Score a model on text, minimal pairs, tasks, wording and replies, or compare and rank several."""
    from jaxlm.evaluate import EvaluationConfig
    from jaxlm.evaluate.tasks import names_task
    from jaxlm.report.card import claim_folder, write_card
    from jaxlm.report.card_tables import summary
    from jaxlm.run.report_card import names_model, report_card

    further = [name for name in files or () if task and names_task(name)]  # as in --task a b
    words = [name for name in files or () if name not in further]
    has_items = any([task, pairs, wording, terms, replies])
    rivals = list(takewhile(names_model, words if has_items else words[:-1]))
    others = [*rivals, *(against or ())]
    settings: dict[str, Any] = {
        "files": words[len(rivals) :],
        "tasks": [each for name in task or () for each in comma_list(name)] + further,
        "pairs": pairs or (),
        "replies": replies or None,
        "reply_tokens": reply_tokens,
        "wording": wording or (),
        "terms": terms,
        "varieties": comma_list(varieties),
        "sentences_per_term": sentences_per_term,
        "languages": comma_list(languages),
        "source_language": source_language,
        "shots": shots,
        "limit": limit,
        "context": context,
        "max_bytes": max_bytes,
        "include_path": include_path or (),
        "chat_template": chat_template,
        "system": system,
        "thinking": thinking,
        "think_end": think_end,
        "generation": generation,
        "run_generated_code": run_generated_code,
    }
    fields = {"text_field": text_field, "prompt_field": prompt_field, "response_field": response_field}
    out = out and out.expanduser()
    if out:
        claim_folder(out)
    card = report_card(
        model,
        EvaluationConfig.parse(settings),
        others if rivals or len(others) != 1 else others[0],
        reading={"unit": unit.value, "encoding": encoding, **fields} | ({"format": format} if format else {}),
        load_model=lambda name: load_model(name, dtype, trust_code, mesh),
    )
    if out:
        write_card(card, out)
    if json:
        brief: dict[str, Any] = {"rows": list(map(summary, card["rows"]))}
        if "others" in card:
            brief["others"] = {name: list(map(summary, rows)) for name, rows in card["others"].items()}
        return print_json(card | brief)
    if out:
        stdout.print(f"The page is {out / 'card.html'}", soft_wrap=True)
    print_card(card)
