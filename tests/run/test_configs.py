import pytest

from jaxlm.corpus import language_code, load_parallel
from jaxlm.errors import UserError
from jaxlm.run.config_files import SHIPPED, read_config, read_settings
from jaxlm.studies.study.config import read_study
from jaxlm.studies.sweep import sweep_cells


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.toml")), ids=lambda path: path.stem)
def test_every_shipped_config_loads_by_name_and_opens_with_a_summary(path):
    read = read_study if "study" in read_settings(path) else sweep_cells
    given = ["base=model", "corpus.files=text"] if path.stem == "adapt" else []
    assert read(path.stem, given) == read(path, given)
    assert path.read_text().startswith("# ")


def test_a_config_extends_another_and_overrides_win(project):
    (project / "sub").mkdir()
    (project / "sub/wide.toml").write_text(
        '\ufeffextends = "../tiny.toml"\r\n[model]\r\nwidth = 64\r\n', newline=""
    )
    config = read_config("sub/wide.toml", ["model.layers=3", "corpus.files=[a.txt, b.txt]", "model.dropout="])
    assert (config.model.width, config.model.layers, config.model.context, config.model.dropout) == (
        64,
        3,
        32,
        0,
    )
    assert config.corpus.files == ("a.txt", "b.txt")


def test_choosing_another_tokenizer_drops_the_settings_of_the_old_one():
    assert read_config("quickstart", ["tokenizer.name=bytes"]).tokenizer.kind is None
    assert read_config("quickstart", ["tokenizer.kind=unigram"]).tokenizer.vocab_size == 1024


def test_a_section_that_is_unset_and_set_again_starts_afresh(project):
    model = read_config("tiny.toml", ["model=", "model.layers=3"]).model
    assert model.model_dump(exclude_unset=True) == {"layers": 3}


def test_the_languages_of_the_fineweb_study_have_parallel_text():
    main = read_study("study-fineweb2")[0]
    study, files = main.study, main.arms["English BPE"]["corpus"]["files"]
    languages = {"eng_Latn", *(language_code(file.split("/")[-3]) for file in files[1:])}
    assert languages <= set(load_parallel("sample").lines)
    assert set(map(language_code, study.tokenizers["parity BPE"].weights)) == languages


def test_a_note_is_not_inherited(project):
    (project / "mine.toml").write_text('extends = "quickstart"')
    assert read_config("quickstart").note
    assert read_config("mine.toml").note is None


def test_paths_may_hold_variables(monkeypatch):
    monkeypatch.setenv("JAXLM_DATA", "/data")
    assert read_config("wikipedia").corpus.files == ("/data/wikipedia",)
    keys = ("pairs", "tasks", "wording", "terms", "include_path")
    overrides = ["chat.template=$JAXLM_DATA/a", *(f"evaluate.{key}=$JAXLM_DATA/a" for key in keys)]
    config = read_config("wikipedia", overrides)
    assert config.chat.template == config.evaluate.terms == "/data/a"
    assert {getattr(config.evaluate, key) for key in keys if key != "terms"} == {("/data/a",)}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.widht=8", "Did you mean model.width"),
        ("train.learning_rate=1", "Did you mean optimizer.learning_rate"),
        ("modle.width=8", "Did you mean model"),
        ("train.steps=-1", "Bad train.steps = -1"),
        ("train.steps=many", "Bad train.steps = 'many'"),
        ("optimizer.learning_rate=nan", "Bad optimizer.learning_rate"),
        ("model.heads=3", "multiple of heads"),
        ("steps", "like train.steps=100"),
        ("corpus=", "corpus.files or a store"),
        ("tokenizer=3", "Bad tokenizer"),
    ],
)
def test_a_bad_setting_is_one_line_that_names_it(project, override, message):
    with pytest.raises(UserError, match=message) as caught:
        read_config("tiny.toml", [override])
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[model", "not UTF-8 TOML"),
        (b"\xff\xfe", "not UTF-8 TOML"),
        (b'extends = "bad.toml"', "extends itself"),
    ],
)
def test_a_bad_file_is_named(project, content, message):
    (project / "bad.toml").write_bytes(content)
    with pytest.raises(UserError, match=f"bad.toml.*{message}"):
        read_config("bad.toml")


def test_a_misspelt_name_suggests_the_shipped_one():
    with pytest.raises(UserError, match="quickstart"):
        read_config("quikstart")
