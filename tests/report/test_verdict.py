"""A run's verdict, from made-up measurements whose truth is known."""

import csv
import io
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

from jaxlm.cli.run_tables import show_result
from jaxlm.evaluate.ranking import rank
from jaxlm.evaluate.verdict import judge, verdict
from jaxlm.intervals import Items, beside
from jaxlm.progress import Terminal
from jaxlm.report.card_tables import notes, verdicts
from jaxlm.report.curves import save_loss_plot
from jaxlm.report.results import Result
from jaxlm.report.verdict import findings, write_verdict_page

NASTY = "<img src=x onerror=alert(1)>"


def text(language, change=0.0, documents=20, **more):
    bits = 200 * (1 + change * np.linspace(0.9, 1.1, documents))
    items = Items(bits.tolist(), [100] * documents, higher_is_better=False)
    row = {"corpus": "news", "source": language, "language": language, "tokens": 500, "trained_on": 0.0}
    return row | {"bits_per_byte": items.value, "items": asdict(items)} | more


def loops(count):
    items = Items([1.0] * count + [0.0] * (20 - count), [1] * 20, higher_is_better=False, is_share=True)
    outputs = [{"prompt": NASTY, "reply": f"{count} loops", "faults": ["loops"] * (count > 10)}] * 5
    row = {"task": "replies", "language": "tur_Latn", "metric": "loops", "group": None, "outputs": outputs}
    return row | {"value": items.value, "interval": items.interval, "items": asdict(items)}


def premiums(tokens):
    row = {"corpus": "sample", "language": "tur_Latn", "language_name": "Turkish"}
    return [row | {"tokens": tokens, "premium": tokens / 100}]


def finished(*scores, replies=(), **more):
    unchanged = [text(row["source"], 0, len(row["items"]["totals"])) for row in scores]
    before = {"scores": unchanged, "tasks": list(replies[:1]), "premiums": premiums(200)}
    after = {"scores": list(scores), "tasks": list(replies[1:]), "premiums": premiums(200)}
    speed = {"mfu": None, "training_seconds": 1, "tokens_per_second": 1, "compile_seconds": 1}
    rest = {"step": 9, "val_loss": 2.0, "first_val_loss": 3.0, "custom": {}, "samples": [], "settings": {}}
    return (
        after | speed | rest | {"before": before, "verdict": verdict(before, after), "run_dir": "run"} | more
    )


def printed(result):
    screen = Terminal(file=io.StringIO(), width=100)
    show_result(screen, result, "A note.")
    return screen.file.getvalue()


def test_a_loss_is_named_before_any_gain_and_a_trifle_after_both():
    scores = text("eng_Latn", 0.003), text("tur_Latn", -0.1), text("zho_Hant", 0.05)
    assert findings(finished(*scores)) == [
        "Worse than its base in Chinese (Traditional) (news, +5.0%).",
        "Better than its base in Turkish (news, −10.0%).",
        "Unchanged, within 1%, in English (news, +0.3%).",
    ]


def test_a_rise_that_could_not_be_tested_goes_before_a_gain():
    first, second = findings(finished(text("eng_Latn", -0.1), text("tur_Latn", 0.2, documents=3)))
    assert first.startswith("Too few documents for a verdict in Turkish") and second.startswith("Better")


@pytest.mark.parametrize(
    ("trained_on", "left_out", "flag", "opening"),
    [(0.3, 0.3, False, "Better"), (1.0, 0.0, True, "No verdict"), (None, 0.0, None, "Better")],
)
def test_a_gain_counts_only_if_trained_text_was_left_out(trained_on, left_out, flag, opening):
    result = finished(text("tur_Latn", -0.1, trained_on=trained_on, left_out=left_out))
    assert result["verdict"][0]["trained_on"] is flag and findings(result)[0].startswith(opening)
    assert f"{left_out:.1%}" in printed(result)


def test_text_that_was_trained_on_gives_no_gain_in_json_either_but_still_a_loss():
    before, *runs = ({"scores": [text("tur_Latn", change, trained_on=1.0)]} for change in (0, -0.1, 0.1))
    assert [verdict(before, after)[0]["verdict"] for after in runs] == ["trained on", "worse"]


def test_neither_a_comparison_nor_a_ranking_is_led_by_a_model_that_trained_on_the_text():
    more = {"bytes": 2000, "left_out": 0.0, "interval": None, "lossy_documents": 0}
    rows = [text("news", -0.1, trained_on=1.0, **more), text("news", **more)]
    (line,) = verdicts({}, [Result.of(beside(*rows))])
    assert line.text == "No verdict, since a model trained on it: news (bits per byte)."
    models = [{"name": name, "parameters": 1} for name in ("run", "base")]
    (line,) = verdicts({"ranking": rank(models, [[row] for row in rows], [1, 1])}, [])
    assert line.text == "No verdict, since run, which ranks first, trained on news."


def test_a_comparison_names_languages_and_the_models_whose_training_is_unknown():
    (line,) = verdicts({}, [Result.of(beside(text("tur_Latn", -0.1), text("tur_Latn")))])
    assert line.text == "Better: Turkish (bits per byte)."
    models = [
        {"name": name, "store_is_missing": False, "unchecked": name == "export"} for name in ("run", "export")
    ]
    (note,) = notes([], models)
    assert note.text.startswith("Not all that export trained on could be searched")


def test_a_model_whose_replies_got_worse_is_not_called_better():
    result = finished(text("tur_Latn", -0.1), replies=[loops(4), loops(15)])
    assert result["verdict"][0]["verdict"] == "mixed" and "Better" not in printed(result)
    assert findings(result)[0] == "Worse than its base in Turkish (replies that loop, 20.0% → 75.0%)."
    assert finished(text("tur_Latn", -0.1), replies=[loops(4), loops(5)])["verdict"][0]["verdict"] == "better"


def test_the_verdict_ends_the_screen_and_says_which_step_it_is_about():
    lines = printed(finished(text("tur_Latn", -0.1), shipped_step=5, stopped_early=True)).splitlines()
    assert lines[-1] == "Better than its base in Turkish (news, −10.0%)." and "A note." in lines
    assert "stopped early, at step 9" in lines[-3] and "step 5" in lines[-3]


def test_costs_appear_and_decoding_is_timed_only_if_the_tokenizer_changed():
    result = finished(text("tur_Latn", -0.1))
    assert "Premium" not in printed(result) and "Decode" not in printed(result)
    assert judge(None, None, result["before"], result)[0]["decode_seconds_after"] is None
    extended = printed(finished(text("tur_Latn", -0.1, tokens=250), premiums=premiums(100)))
    assert "Premium" in extended and "500 → 250" in extended


def test_the_page_has_the_replies_side_by_side_as_text(page, tmp_path):
    save_loss_plot([], tmp_path / "loss")
    result = finished(text(NASTY, -0.1), replies=[loops(4), loops(15)])
    write_verdict_page(tmp_path / "report.html", NASTY, result)
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("img").count() == 1 and NASTY in page.inner_text(".forest")
    assert page.locator(".prose td").all_inner_texts()[:3] == [NASTY, "4 loops", "15 loops\n[loops]"]


def test_the_loss_plot_draws_each_finite_point_where_it_belongs(tmp_path):
    lines = [{"step": 0, "val_loss": 4.0}, {"step": 5, "loss": float("inf")}, {"step": 10, "val_loss": 2.0}]
    save_loss_plot(lines, tmp_path / "loss")
    with (tmp_path / "loss.csv").open() as file:
        assert [row["loss"] for row in csv.DictReader(file)] == ["4", "2"]
    ys, xs = np.nonzero((np.array(Image.open(tmp_path / "loss.png"))[100:] == (0xD5, 0x5E, 0)).all(axis=-1))
    assert np.corrcoef(xs, ys)[0, 1] > 0.99  # it falls to the right
    assert (tmp_path / "loss.pdf").read_bytes().startswith(b"%PDF")
