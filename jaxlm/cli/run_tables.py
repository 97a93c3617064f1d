"""A run's plan and result, for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxlm.cli.blocks import show
from jaxlm.cli.output import table
from jaxlm.progress import Terminal
from jaxlm.report.blocks import Block, Heading, Text


def show_plan(screen: Terminal, plan: Mapping[str, Any]) -> None:
    premiums, has_base = plan["premiums"], plan["settings"] is not None
    if premiums and not has_base:  # with a base, the result shows any change
        title = f"Cost of the tokenizer's {plan['vocab_size']:,} entries on {premiums[0]['corpus']}"
        rows = [
            (r["language"] + "*" * r["lossy"], r["language_name"], r["tokens"], r["premium"])
            for r in premiums
        ]
        screen.print(table(["Language", "Name", "Tokens", "Premium"], rows, title, labels=2), "")

    prepared = plan["preparation"]
    dropped = ", ".join(f"{reason} {count:,}" for reason, count in prepared["dropped"].items())
    screen.print(
        f"Kept {prepared['documents_kept']:,} of {prepared['documents_read']:,} documents"
        + (f" (dropped: {dropped})." if dropped else ".")
    )
    removed = prepared.get("test_text")
    if removed and any(removed.values()):
        screen.print(
            f"Text that the run will score is kept out of training: {removed['documents']:,} document(s) "
            f"left out and {removed['trimmed']:,} trimmed, {removed['bytes']:,} bytes in all."
        )
    too_long = [
        f"{s['dropped']:,} chats of {s['source']} fit in no sequence, and are left out."
        for s in plan["sources"]
        if s["dropped"]
    ]
    for warning in prepared["warnings"] + too_long:
        screen.print(f"Note: {warning}")
    rows = [(s["source"], s["tokens"], f"{s['share']:.1%}", f"{s['epochs']:.2f}") for s in plan["sources"]]
    screen.print(table(["Source", "Tokens", "Share", "Epochs"], rows), "")
    screen.print(f"{_parameters(plan)} Batches are {plan['real_token_share']:.1%} real tokens.")
    settings = plan["settings"]
    if settings:
        batch = f"{settings['train.batch_size']:,} × {settings['data.length']:,} tokens"
        rate = settings["optimizer.learning_rate"]
        screen.print(f"{settings['train.steps']:,} steps of {batch}, with the learning rate {rate}.")
    fresh = plan.get("fresh_parameters")
    if fresh:
        screen.print(f"The base lacks {len(fresh):,} array(s), such as {fresh[0]}. They start afresh.")


def show_result(screen: Terminal, result: Mapping[str, Any], note: str = "") -> None:
    """Print a finished run. The verdict comes last, after the config's `note`, so that it stays in sight."""
    from jaxlm.report import card_tables as tables  # these import NumPy, which `--help` does not need
    from jaxlm.report import verdict
    from jaxlm.report.replies import reply_examples, reply_table
    from jaxlm.report.results import Result, task_results

    has_verdict = result.get("verdict") is not None
    blocks: list[Block] = [Text(""), *map(Text, _training(result))]
    if not has_verdict and result.get("shipped_step", result["step"]) != result["step"]:
        blocks.append(verdict.shipped_step(result))
    texts = [] if result.get("verdict") else result["scores"]
    results = [*map(Result.of, texts), *task_results(result)]
    headings = tables.BEFORE_AND_AFTER if has_verdict else tables.AGAINST
    blocks += [Text(""), verdict.premium_table(result), tables.text_table(results)]
    blocks += [tables.task_table(results, headings), *reply_examples(results, headings, brief=True)]
    show(screen, [*blocks, reply_table(results, headings), *tables.notes(results)])

    for name, value in result["custom"].items():
        screen.print(f"{name}: {value}")
    if result["samples"]:
        screen.print("Samples, with the prompt in brackets:")
        lines = [
            f"  [{sample['prompt']}]{sample['text']}".replace("\n", " ↵ ") for sample in result["samples"]
        ]
        screen.print("\n".join(lines) + "\n", soft_wrap=True)
    screen.print(f"The run is in {result['run_dir']}" + f"\n\n{note}" * bool(note), soft_wrap=True)
    if has_verdict:
        show(screen, [Heading("Verdict"), *verdict.evidence(result), Text(""), *verdict.conclusions(result)])


def _training(result: Mapping[str, Any]) -> Iterator[str]:
    search = result.get("rate_search")
    if search:
        trials = f"{len(search['trials'])} trials of {search['steps']:,} steps"
        yield f"{trials} chose a learning rate of {search['learning_rate']:.2g}."
    if result["val_loss"] is None:
        yield f"Trained {result['step']:,} steps. No text was held out, so there is no validation loss."
    else:
        losses = (result["first_val_loss"], result["val_loss"])
        fall = " → ".join(f"{loss:.3f}" for loss in losses if loss is not None)
        yield f"Validation loss {fall} in {result.get('shipped_step', result['step']):,} steps."
    use = "" if result["mfu"] is None else f" ({result['mfu']:.1%} MFU)"
    yield (
        f"The steps took {result['training_seconds']:,.1f} s at {result['tokens_per_second']:,.0f} tokens/s"
        f"{use}, after {result['compile_seconds']:,.1f} s of compilation."
    )


def _parameters(plan: Mapping[str, Any]) -> str:
    every, learning = plan["parameters"], plan["learning_parameters"]
    return f"{every:,} parameters" + ("." if learning == every else f", of which {learning:,} learn.")
