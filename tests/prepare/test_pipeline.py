import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import unicodedata

import pytest

from jaxlm.corpus import CorpusConfig
from jaxlm.errors import UserError
from jaxlm.prepare import (
    PrepareConfig,
    clean_corpus,
    open_store,
    parts,
    pipeline,
    prepare,
    prepare_share,
    shards,
)
from jaxlm.prepare.encoding import Encoder
from jaxlm.prepare.parse import Parser
from jaxlm.storage import digests
from jaxlm.tokenizers import load_tokenizer

CONFIG = PrepareConfig(validation_fraction=0, skip="language,wrong_script")
KILLED_AT_THE_FIFTH_PART = """
import os, signal, sys
from jaxlm.corpus import CorpusConfig
from jaxlm.prepare import PrepareConfig, parts, prepare, shards
from jaxlm.tokenizers import load_tokenizer

def save(part, path, save=parts.Part.save):
    os.kill(os.getpid(), signal.SIGKILL) if path.stem == "4" else save(part, path)

shards.PART_CHARACTERS, parts.Part.save = 4000, save
config = PrepareConfig(validation_fraction=0, skip="language,wrong_script")
prepare(CorpusConfig(files=sys.argv[1]), config, load_tokenizer("bytes"), sys.argv[2], workers=1)
"""


@pytest.fixture
def scanned(monkeypatch):
    """Makes parts of ten documents, and lists the records that this process scans."""
    records, scan = [], Parser.__call__
    monkeypatch.setattr(shards, "PART_CHARACTERS", 4000)
    monkeypatch.setattr(Parser, "__call__", lambda self, block: records.extend(block) or scan(self, block))
    return records


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
def test_workers_share_the_work_and_change_nothing(store_of, prose, scanned):
    shared = store_of(prose + prose[:9], workers=2)
    assert len(scanned) < len(prose)
    assert contents(shared.folder) == contents(store_of(prose + prose[:9]).folder)


def test_a_fault_in_a_worker_is_named_by_file_and_line(store_of, prose, scanned):
    with pytest.raises(UserError, match=r"corpus\.jsonl, line 1: no field"):
        store_of([{}, *prose], workers=2)


def test_a_killed_preparation_is_refused_then_resumed(
    store_of, corpus_of, prose, tokenizer, scanned, tmp_path
):
    corpus, folder = corpus_of(prose), tmp_path / "killed"
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_FIFTH_PART, *corpus.files, folder])
    assert killed.returncode == -9
    with pytest.raises(UserError, match="no finished preparation"):
        open_store(folder, tokenizer)
    prepare(corpus, CONFIG, tokenizer, folder, workers=1)
    assert [record.line for record in scanned] == list(range(41, 201))
    assert contents(folder) == contents(store_of(corpus).folder)


def test_jobs_take_a_file_each_and_join_to_the_same_store(
    store_of, corpus_of, prose, tokenizer, scanned, tmp_path, monkeypatch
):
    corpus = CorpusConfig(files=[corpus_of(prose[50 * n :], f"{n}.jsonl").files[0] for n in range(3)])
    taken = [prepare_share(corpus, CONFIG, tokenizer, tmp_path / "jobs", job, 3, 1) for job in range(3)]
    assert taken == [[file] for file in corpus.files]
    scanned.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "__call__", None)
        store = prepare(corpus, CONFIG, tokenizer, tmp_path / "jobs", 1)
    assert not scanned and store.report["dropped"] == {"exact_duplicate": 250}
    assert contents(store.folder) == contents(store_of(corpus).folder)


def test_unfinished_work_on_a_file_that_has_changed_is_not_reused(corpus_of, tokenizer, tmp_path):
    prepare_share(corpus_of(["cat"]), CONFIG, tokenizer, tmp_path / "store", 0, 1)
    store = prepare(corpus_of(["dog"]), CONFIG, tokenizer, tmp_path / "store")
    assert tokenizer.decode(store.train["und"].tokens[1:-1].tolist()) == "dog"


def test_a_finished_store_is_reused_and_never_overwritten(store_of, corpus_of, tokenizer, scanned):
    folder = store_of(["cat"]).folder
    before = contents(folder)
    prepare(corpus_of(["cat"], "moved.jsonl"), CONFIG, tokenizer, folder)
    with pytest.raises(UserError, match="differs in: corpus, seed"):
        prepare(
            corpus_of(["dog"]),
            PrepareConfig(validation_fraction=0, skip="language,wrong_script", seed=1),
            tokenizer,
            folder,
        )
    assert len(scanned) == 1 and contents(folder) == before


def test_a_file_of_the_users_is_not_overwritten(corpus_of, tokenizer, tmp_path):
    with pytest.raises(UserError, match=r"already holds a file called validation\.jsonl"):
        prepare(corpus_of(["cat"], "validation.jsonl"), CONFIG, tokenizer, tmp_path)


def test_malformed_records_are_skipped_only_on_request_and_are_named(store_of):
    report = store_of(["cat", {"text": 1}], skip_malformed=True).report
    assert report["dropped"] == {"malformed": 1} and report["examples"][0]["line"] == 2 and report["warnings"]


def test_the_command_accounts_for_every_document(cli, corpus_of, tmp_path):
    command = [
        "prepare",
        *corpus_of(["你好", "再见", "你好", "123"]).files,
        "-t",
        "bytes",
        "--out",
        tmp_path / "a",
    ]
    report = json.loads(cli(*command, "--json")[1])
    assert [report[key] for key in ("documents_read", "documents_kept", "tokens")] == [4, 2, 16]
    assert report["dropped"] == {"exact_duplicate": 1, "few_letters": 1}
    assert "corpus.jsonl:3" in cli(*command)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "missing.txt"),
        (["sample", "--set", "similarty=0.9"], "Did you mean similarity?"),
        (["sample", "--validation-fraction", "1"], "Bad validation_fraction"),
        (["sample", "--encoding", "big6"], "not a text encoding"),
        (["sample", "--workers", "0"], "neither a number"),
        (["sample", "--test-text", "missing.txt"], "missing.txt"),
        (["sample", "--job", "2/2"], "Jobs count from 0"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(cli, tmp_path, arguments, message):
    error, _ = cli("prepare", *arguments, "-t", "bytes", "--out", tmp_path / "store")
    assert message in error and "\n" not in error and not (tmp_path / "store").exists()


def test_a_store_inside_its_corpus_is_not_read_as_text(corpus_of, prose, tokenizer, tmp_path):
    corpus_of(prose)
    corpus = CorpusConfig(files=tmp_path)
    stores = [prepare(corpus, PrepareConfig(), tokenizer, tmp_path / name) for name in ("a", "a", "b")]
    assert [store.report["documents_read"] for store in stores] == [len(prose)] * 3


def test_a_chat_with_an_unknown_role_is_malformed(store_of):
    records = ["cat", {"messages": [{"role": role, "content": "a"} for role in ("user", "oracle")]}]
    with pytest.raises(UserError, match=r"line 2: .*'oracle'"):
        store_of(records)
    assert store_of(records, skip_malformed=True).report["dropped"] == {"malformed": 1}


def test_text_is_cleaned_once_for_tokenizers_stores_and_seeds(
    cli, corpus_of, prose, scanned, tmp_path, monkeypatch
):
    monkeypatch.setattr(pipeline, "WORTH_KEEPING_BYTES", 0)
    text = [*corpus_of(prose).files, "--workers", 1]
    for command in (
        ["train-tokenizer", "--kind", "bpe", "--vocab-size", 300, "--out", tmp_path / "bpe"],
        ["prepare", "-t", tmp_path / "bpe", "--out", tmp_path / "a"],
        ["prepare", "-t", "bytes", "--out", tmp_path / "b"],
        ["prepare", "-t", "bytes", "--out", tmp_path / "c", "--seed", 1],
    ):
        assert cli(*command, *text)[0] is None
    assert len(scanned) == len(prose)
    shutil.rmtree(next((tmp_path / ".cleaned").glob("parts-*")))
    cli("prepare", "-t", "bytes", "--out", tmp_path / "d", *text)
    assert contents(tmp_path / "d") == contents(tmp_path / "b") != contents(tmp_path / "c")


def test_damaged_cleaned_text_is_never_tokenized(corpus_of, prose, tokenizer, tmp_path):
    corpus, cleaned = corpus_of(prose), tmp_path / "cleaned"
    prepare(corpus, CONFIG, tokenizer, tmp_path / "a", cleaned=cleaned)
    (part,) = cleaned.glob("parts-*/0.*.part")
    data = bytearray(part.read_bytes())
    data[-1000] ^= 1
    part.write_bytes(data)
    with pytest.raises(UserError, match="is damaged"):
        prepare(corpus, CONFIG, tokenizer, tmp_path / "b", cleaned=cleaned)


def test_a_tokenizer_learns_decomposed_korean_as_it_will_be_stored(cli, tmp_path):
    text = "고양이가 창가에 앉아서 밖을 바라본다. 아이들은 학교 운동장에서 공을 차며 논다."
    counts = []
    for form in ("NFC", "NFD"):
        (file := tmp_path / f"{form}.txt").write_text(unicodedata.normalize(form, text))
        cli("train-tokenizer", file, "--kind", "bpe", "--vocab-size", 320, "--out", tmp_path / form)
        counts.append(len(load_tokenizer(tmp_path / form).encode(text)))
    assert counts[0] == counts[1] < len(text.encode()) * 0.6


def test_a_resume_reads_only_files_that_were_touched(corpus_of, prose, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "SETTLED_SECONDS", -1)
    corpus, hashed, digest = corpus_of(prose * 2), [], hashlib.file_digest
    (path,) = corpus.files
    monkeypatch.setattr(
        hashlib, "file_digest", lambda file, name: hashed.append(str(file.name)) or digest(file, name)
    )
    for _ in range(2):
        prepare(corpus, CONFIG, tokenizer, tmp_path / "store")
    assert hashed.count(path) == 1
    before = os.stat(path)
    time.sleep(0.02)
    corpus_of(prose[::-1] * 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match="differs in: corpus"):
        prepare(corpus, CONFIG, tokenizer, tmp_path / "store")


@pytest.mark.parametrize("changed", ["corpus.jsonl", "new.jsonl"])
def test_a_corpus_that_changes_on_the_way_is_refused(
    corpus_of, store_of, prose, tokenizer, scanned, tmp_path, monkeypatch, changed
):
    corpus_of(prose)
    corpus, scan = CorpusConfig(files=f"{tmp_path}/*.jsonl"), Parser.__call__

    def scan_and_meddle(self, block):
        if block[0].line == 41:
            corpus_of(prose[::-1], changed)
        return scan(self, block)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=f"{changed} changed while"):
        patch.setattr(Parser, "__call__", scan_and_meddle)
        prepare(corpus, CONFIG, tokenizer, tmp_path / "store", 1)
    corpus_of(prose)
    again = prepare(corpus, CONFIG, tokenizer, tmp_path / "store", 1)
    assert contents(again.folder) == contents(store_of(corpus).folder)


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_makes_the_same_store(store_of, prose, scanned, monkeypatch):
    distributed = pytest.importorskip("distributed", reason="needs the dask extra")
    records = [*prose, *prose[:9], *(text[::-1] for text in prose)]
    settings = {"validation_fraction": 0.05, "test_texts": [prose[7][:80]]}
    alone, save, lost = store_of(records, **settings), parts.Part.save, []
    with (
        distributed.LocalCluster(
            n_workers=3,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            silence_logs=50,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        processes = client.run(os.getpid)

        def save_and_kill(part, path):
            if path.name == "3.parsed":  # the worker that has the most in hand, running or finished
                held, running = client.has_what(), client.processing()
                busiest = max(processes, key=lambda worker: len(held[worker]) + len(running[worker]))
                lost.extend([*held[busiest], *running[busiest]])
                os.kill(processes[busiest], signal.SIGKILL)
            save(part, path)

        scanned.clear()
        monkeypatch.setattr(parts.Part, "save", save_and_kill)
        shared = store_of(records, workers=cluster.scheduler_address, **settings)
    assert len(lost) > 1 and not scanned
    assert contents(shared.folder) == contents(alone.folder)


def test_a_run_is_told_of_the_files_that_its_corpus_leaves_out(tmp_path, prose, capsys):
    (tmp_path / "text").mkdir()
    for name in "a.txt", "b.doc":
        (tmp_path / "text" / name).write_text(prose[0])
    clean_corpus(CorpusConfig(files=tmp_path / "text"), PrepareConfig(), tmp_path / "cleaned", workers=1)
    assert "b.doc" in capsys.readouterr().err.replace("\n", "")
