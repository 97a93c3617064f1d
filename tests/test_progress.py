import pytest

from jaxlm import progress
from jaxlm.progress import duration, progress_bar, stage, timeline


@pytest.fixture
def wait(monkeypatch):
    """Move a mock clock on."""
    now = [progress.time.monotonic()]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_a_stage_is_timed_without_the_stages_inside_it(wait):
    with timeline() as stages, stage("Training"):
        wait(5)
        for _ in range(2):
            with stage("Labelling"):
                wait(3)
    assert stages.seconds == pytest.approx({"Labelling": 6, "Training": 5})


def test_the_time_left_follows_the_pace_so_far_and_leaves_out_skipped_stages(wait, capsys):
    with timeline() as stages:
        stages.expected = {"Skipped": 900, "Scoring": 120, "Training": 1200}
        with stage("Scoring"):
            wait(360)
        with stage("Training"), stage("Unforeseen"):
            pass
    assert capsys.readouterr().err.splitlines() == [
        "[0:00] Scoring (about 22 min to go)",
        "[6:00] Training (about 40 min to go)",
        "[6:00] Unforeseen",
    ]


def test_a_stage_outside_a_timeline_says_nothing(capsys):
    with stage("Training"):
        pass
    assert capsys.readouterr().err == ""


def test_a_piped_log_gets_the_time_left_of_a_resumed_bar(wait, capsys):
    with progress_bar("Training", 100, done=50) as advance:
        wait(60)
        advance(10, note="loss 2.0")
    assert capsys.readouterr().err.strip() == "Training 60/100, 4 min left  loss 2.0"


@pytest.mark.parametrize(
    ("seconds", "words"), [(0.2, "1 s"), (95, "95 s"), (600, "10 min"), (9000, "2.5 h"), (259200, "3.0 days")]
)
def test_durations(seconds, words):
    assert duration(seconds) == words
