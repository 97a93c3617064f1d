import gzip
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

import jaxlm
from jaxlm.run import text_sample
from jaxlm.run.folder import RunFolder
from jaxlm.run.forecast import forecast


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(text_sample, "READ_BYTES", 400_000)
    monkeypatch.setattr(text_sample, "SAMPLE_BYTES", 100_000)


def documents(count, alphabet="abcdefgh ", seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(alphabet, k=rng.randrange(100, 900))) for _ in range(count)]


def as_lines(texts):
    return "".join(json.dumps({"text": text, "url": "x" * 200}) + "\n" for text in texts).encode()


def sampled(folder, **options):
    corpus = jaxlm.CorpusConfig(files=str(folder / "text"), **options)
    sample, scale = text_sample.write_sample(corpus, folder / "sample.jsonl")
    return list(jaxlm.read_documents(sample)), scale


@pytest.mark.parametrize("form", ["jsonl", "jsonl.gz", "parquet", "one book", "many files"])
def test_a_sample_scales_up_to_the_whole_text(tmp_path, small_sample, monkeypatch, form):
    texts, folder = documents(6000), tmp_path / "text"
    folder.mkdir()
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), folder / "en.parquet")
    elif form == "one book":
        (folder / "en.txt").write_text("".join(texts))
    elif form == "many files":
        for number in range(300):
            (folder / f"part{number}.jsonl").write_bytes(as_lines(texts[number::300]))
    else:
        (folder / f"en.{form}").write_bytes(
            gzip.compress(as_lines(texts)) if "gz" in form else as_lines(texts)
        )
    parsed, parse = [], text_sample.parse_record
    monkeypatch.setattr(text_sample, "parse_record", lambda *given: parsed.append(0) or parse(*given))
    found, scale = sampled(tmp_path)
    size = sum(len(each.text) for each in found)
    assert 40_000 < size < 200_000 and len(parsed) < 2000
    assert size * scale == pytest.approx(sum(map(len, texts)), rel=0.1)


def test_languages_keep_their_shares_however_much_of_each_file_is_read(tmp_path, small_sample):
    (tmp_path / "text").mkdir()
    english, chinese = documents(6000), documents(300, "小貓跳上沙發")
    (tmp_path / "text/en.jsonl").write_bytes(as_lines(english))
    (tmp_path / "text/zh-TW.jsonl").write_bytes(as_lines(chinese))
    found, scale = sampled(tmp_path)
    characters = scale * sum(len(each.text) for each in found if each.language == "zho_Hant")
    assert characters == pytest.approx(sum(map(len, chinese)), rel=0.4)


def test_a_small_corpus_is_its_own_sample_with_its_chats_pairs_and_groups(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    records = [
        {"text": "Plain."},
        {"prompt": "Two and two?", "response": "Four."},
        {"messages": turns, "enable_thinking": False},
        {"prompt": turns[:1], "chosen": "Hello", "rejected": "Go away"},
    ]
    (tmp_path / "text").mkdir()
    lines = [json.dumps(record | {"topic": f"t{n}", "lang": "en"}) + "\n" for n, record in enumerate(records)]
    (tmp_path / "text/all.jsonl").write_text("".join(lines))
    whole = jaxlm.read_documents(jaxlm.CorpusConfig(files=str(tmp_path / "text"), group_by="topic"))
    found, scale = sampled(tmp_path, group_by="topic")
    assert scale == 1
    assert [vars(each) | {"source": ""} for each in found] == [vars(each) | {"source": ""} for each in whole]


def dry_run(*overrides, config="tiny.toml", accelerator=None):
    return forecast(jaxlm.read_config(config, overrides), accelerator=accelerator)


def test_gpt2_is_sized_for_another_mesh_and_device_and_nothing_is_written(project):
    text, before = "tokenizer.name=bytes", sorted(project.iterdir())
    overrides = "corpus.files=text.jsonl", text, "model.vocab_size=50257", "mesh.data=1", "mesh.fsdp=8"
    found = dry_run(*overrides, config="gpt2-124m", accelerator="h100")
    assert (found["parameters"], found["device"]) == (124_439_808, "H100")
    assert found["bytes_per_device"]["weights"] == pytest.approx(124_439_808 * 4 / 8, rel=0.01)
    assert found["estimated"] == ["activations", "epochs"]
    assert sorted(project.iterdir()) == before
    # One H100 was measured at 412,000 tokens a second.
    one = dry_run(*overrides[:3], "mesh.data=1", config="gpt2-124m", accelerator="H100")
    assert one["tokens"] / one["stage_seconds"]["Training"] == pytest.approx(412_000, rel=0.3)
    with pytest.raises(jaxlm.UserError, match="Choose from H100"):
        dry_run(accelerator="abacus")


def test_a_corpus_and_a_store_are_counted_as_the_run_counted_them(finished, cli):
    result = RunFolder(finished).read_result()
    tokens = sum(source["tokens"] for source in result["sources"])
    (store,) = finished.glob("prepared/store-*")
    for overrides, how in ((), "estimated"), (("corpus=", f"store={store}"), "counted"):
        output = cli("run", "tiny.toml", *overrides, "--dry-run")[1]
        assert f"{result['parameters']:,} parameters" in output
        assert f"epochs of {tokens:,} tokens, {how}" in output
    assert "Epochs are unknown" in cli("run", "tiny.toml", "corpus.files=absent/", "--dry-run")[1]
    assert "cannot be split over 3 devices" in cli("run", "tiny.toml", "mesh.data=3", "--dry-run")[0]


def test_a_sample_gives_the_tokens_of_the_real_tokenizer(project, small_sample):
    texts = documents(1000, "小貓跳上沙發狗在門口睡覺")
    (project / "zh-TW.jsonl").write_bytes(as_lines(texts))
    found = dry_run("corpus.files=zh-TW.jsonl", "train.epochs=2", "train.steps=")
    tokens = 0.75 * sum(len(text.encode()) + 2 for text in texts)
    assert found["data_tokens"] == pytest.approx(tokens, rel=0.1)
    assert found["tokens"] == pytest.approx(2 * tokens, rel=0.1)


def test_the_micro_batch_is_what_fits_and_at_least_one_sequence_a_device(project):
    assert dry_run("train.micro_batch_size=2", "train.batch_size=4", "mesh.data=4")["rows_per_device"] == 1
    large = "model.context=4096", "model.width=2048", "model.layers=16", "train.batch_size=64"
    small_card, large_card = (
        dry_run(*large, "train.micro_batch_size=auto", accelerator=name) for name in ("L4", "H200")
    )
    assert small_card["rows_per_device"] < large_card["rows_per_device"] < 64
    assert large_card["bytes_per_device"]["total"] < 141e9 < 2.2 * large_card["bytes_per_device"]["total"]


@pytest.mark.slow
def test_an_adaptation_has_the_stages_and_steps_that_were_forecast(finished):
    overrides = ["base=run", "tokenizer=", "tokenizer.extend=run/tokenizer", "tokenizer.vocab_size=270"]
    overrides += ["optimizer.learning_rate=auto", "evaluate.max_bytes=100"]
    found, result = dry_run(*overrides), jaxlm.run_config("tiny.toml", "adapted", overrides)
    unforeseen = ("Loading the base", "Preparing the text")
    assert list(found["stage_seconds"]) == [
        name for name in result["stage_seconds"] if name not in unforeseen
    ]
    assert (found["parameters"], found["steps"]) == (result["parameters"], result["step"])
