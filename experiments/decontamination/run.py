"""Do boilerplate and collections flatter the held-out gain, and what does decontamination cost?"""

import argparse
import gzip
import json
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import jaxlm
from jaxlm.corpus import CorpusConfig
from jaxlm.evaluate.seen import seen_in_training, seen_share
from jaxlm.prepare import PrepareConfig, prepare, selection
from jaxlm.run.folder import RunFolder
from jaxlm.run.stores import reachable_store
from jaxlm.storage import write_text

HERE = Path(__file__).parent
PAGES, PAGE_BYTES = 700, 1200
BASE = """
corpus.files = "{work}/base.jsonl"
tokenizer = {{kind = "bpe", vocab_size = 2048}}
model = {{context = 128, layers = 2, width = 64, heads = 2}}
optimizer = {{learning_rate = 5e-3, warmup_steps = 20}}
train = {{steps = 400, batch_size = 8}}
"""
ADAPT = ["train.steps=200", "train.batch_size=8", "optimizer.learning_rate=3e-3", "replay.share=0"]
# Model-written.
BOILERPLATE = {
    "som_Latn": (
        "Bogga hore | Wararka | Ciyaaraha | Dhaqaalaha | Nala soo xiriir\n"
        "Ku soo dhawoow Wargeyska Xeebta, wararkii ugu dambeeyay maalin kasta.\n",
        "\nLa wadaag maqaalkan asxaabtaada. Isdiiwaangeli si aad u hesho warsidaheena.\n"
        "© Wargeyska Xeebta. Xuquuqda oo dhan way dhowran tahay.",
    ),
    "zho_Hant": (
        "首頁 | 新聞 | 體育 | 財經 | 聯絡我們\n歡迎光臨海岸日報，每天為您帶來最新消息。\n",
        "\n把這篇文章分享給朋友。訂閱我們的電子報。\n© 海岸日報 版權所有，未經授權不得轉載。",
    ),
}


def articles(wikipedia: Path, language: str) -> list[str]:
    with gzip.open(wikipedia / f"{language}.jsonl.gz") as lines:
        return [json.loads(line)["text"] for line in lines]


def opening(text: str) -> str:
    return text.encode()[:PAGE_BYTES].decode(errors="ignore").strip()


def write_corpus(path: Path, texts: dict[str, list[str]]) -> Path:
    records = ({"text": text, "language": language} for language in texts for text in texts[language])
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))
    return path


def gains(wikipedia: Path, work: Path) -> list[dict]:
    """A small base that has seen a little of each language, adapted on the same pages in four forms."""
    texts = {language: articles(wikipedia, language) for language in ("eng_Latn", *BOILERPLATE)}
    seen_by_base = {language: [text[:4000] for text in own[PAGES:][:60]] for language, own in texts.items()}
    write_corpus(work / "base.jsonl", seen_by_base)
    write_text(work / "base.toml", BASE.format(work=work))
    jaxlm.run_config(work / "base.toml", work / "base")
    rows = []
    for language, (header, footer) in BOILERPLATE.items():
        pages = list(map(opening, texts[language][:PAGES]))
        framed = [header + page + footer for page in pages]
        forms = {
            "clean": (pages, []),
            "header and footer": (framed, []),
            "header and footer, not cleaned off": (framed, ["prepare.skip=boilerplate"]),
            "also in a collection": ([*pages, "\n\n".join(pages)], []),
        }
        for number, (form, (documents, settings)) in enumerate(forms.items()):
            corpus = write_corpus(work / f"{language}-{number}.jsonl", {language: documents})
            out, named = corpus.with_suffix(""), [f"base={work / 'base'}", f"corpus.files={corpus}"]
            result = jaxlm.run_config("adapt", out, [*named, *ADAPT, *settings])
            row = next(each for each in result["verdict"] if each["corpus"] == "held-out")
            whole = {language: reachable_store(RunFolder(out)).validation_texts(language)}
            before, after = (jaxlm.bits_per_byte(jaxlm.load(each), whole)[0] for each in (work / "base", out))
            rows.append(
                {"language": language, "form": form, "left_out": row["left_out"]}
                | {"gain": -row["difference"] / row["before"]}
                | {"interval": [-end / row["before"] for end in row["difference_interval"][::-1]]}
                | {"gain_on_all_bytes": 1 - after.bits_per_byte / before.bits_per_byte}
            )
            print(rows[-1])
    return rows


def timed(work, *arguments):
    start = time.process_time()
    return work(*arguments), time.process_time() - start


def cost(files: list[Path], tokenizer_name: str) -> dict:
    """Processor seconds on one worker: of preparation, of its search for held-out text, and of a run's."""
    tokenizer, removal, spent = jaxlm.load_tokenizer(tokenizer_name), selection.remove_held_out_copies, []

    def timed_removal(*arguments):
        index, seconds = timed(removal, *arguments)
        spent.append(seconds)
        return index

    with (
        TemporaryDirectory() as folder,
        mock.patch.object(selection, "remove_held_out_copies", timed_removal),
    ):
        store, seconds = timed(
            prepare, CorpusConfig(files=files), PrepareConfig(), tokenizer, f"{folder}/s", 1
        )
        texts = {name: store.validation_texts(name) for name in store.validation}
        every = [text for own in texts.values() for text in own]
        (seen, _), searching = timed(seen_in_training, every, [[(store, tokenizer)]])
    return {
        "bytes": store.report["bytes_read"],
        "preparation_seconds": seconds,
        "of_which_held_out_search": spent[0],
        "search_before_scoring": searching,
        "bytes_cut": store.report["test_text"]["bytes"],
        "left_out": {name: seen_share(own, seen) for name, own in texts.items()},
    }


def costs(wikipedia: Path, work: Path, tokenizer: str) -> list[dict]:
    files = sorted(wikipedia.glob("*.jsonl.gz"))
    tenth = {name: articles(wikipedia, name)[::10] for name in (file.name.split(".")[0] for file in files)}
    small = [write_corpus(work / "tenth.jsonl", tenth)]
    return [cost(each, tokenizer) for each in (small, small, files)][1:]  # the first loads the libraries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["gains", "costs"])
    parser.add_argument(
        "--wikipedia", type=Path, default=Path(os.environ.get("JAXLM_DATA", "."), "wikipedia")
    )
    parser.add_argument("--work", type=Path, default=Path("runs/decontamination"))
    parser.add_argument("--tokenizer", default="cl100k_base", help="for the costs")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    if given.part == "gains":
        rows = gains(given.wikipedia, given.work)
    else:
        rows = costs(given.wikipedia, given.work, given.tokenizer)
    write_text(HERE / f"{given.part}.json", json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
