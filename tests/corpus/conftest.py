import csv
import io
import json
from xml.sax.saxutils import escape

import pytest

from tests.corpus.documents import zipped

# Model-written.
SENTENCES = {
    "en": ['She said "no", twice.', "Salt & pepper cost 5% more.", "It rains; the cat sleeps.", "We read."],
    "th": ["เธอพูดว่า “ไม่” สองครั้ง", "เกลือและพริกไทยแพงขึ้น 5%", "ฝนตก แมวนอนหลับ", "พวกเราอ่านหนังสือ"],
    "zh-TW": ["她說了兩次「不」。", "鹽和胡椒貴了 5%。", "下雨了，貓在睡覺。", "我們讀書。"],
}
ROWS = list(zip(*SENTENCES.values(), strict=True))
WIDE = [dict(zip(SENTENCES, row, strict=True)) for row in ROWS]
PAIRS = [
    {"src_lang": "en", "tgt_lang": language, "source": row["en"], "target": row[language]}
    for language in ("th", "zh-TW")
    for row in WIDE
]
LONG = [{"id": n, "lang": name, "text": text} for name in SENTENCES for n, text in enumerate(SENTENCES[name])]


def delimited(records, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows([list(records[0]), *(each.values() for each in records)])
    return buffer.getvalue()


def json_lines(records):
    return "".join(json.dumps(each) + "\n" for each in records)


def parquet(records):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer := io.BytesIO())
    return buffer.getvalue()


def workbook(records):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["About these phrases"])
    sheet = book.create_sheet("Phrases")
    for row in [["My phrases"], [], list(records[0]), *(list(each.values()) for each in records)]:
        sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def tmx():
    variant = '<tuv xml:lang="{}"><seg><bpt i="1">&lt;b&gt;</bpt>{}<ept i="1">&lt;/b&gt;</ept></seg></tuv>'
    units = ("".join(variant.format(name, escape(text)) for name, text in row.items()) for row in WIDE)
    body = "".join(f"<tu><note>Checked</note>{unit}</tu>\n" for unit in units)
    return (
        f'<?xml version="1.0"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n<tmx><header/><body>{body}</body></tmx>'
    )


def xliff(language, version):
    pair = '<source><g id="1">{}</g></source><target>{}<x id="2"/></target>'
    pairs = [pair.format(escape(row["en"]), escape(row[language])) for row in WIDE]
    if version == 1:
        body = "".join(
            f"<trans-unit>{each}<alt-trans><target>Old</target></alt-trans></trans-unit>" for each in pairs
        )
        languages = f'source-language="en" target-language="{language}"'
        return f"<xliff><file {languages}><body>{body}</body></file></xliff>"
    body = "".join(f"<unit><segment>{each}</segment></unit>" for each in pairs)
    opening = f'<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="{language}">'
    return f"{opening}<file>{body}</file></xliff>"


def po(language):
    quoted = [[json.dumps(row[name], ensure_ascii=False) for name in ("en", language)] for row in WIDE]
    header = (
        'msgid ""\nmsgstr ""\n"PO-Revision-Date: never\\n"\n"Content-Type: text/plain; charset=CHARSET\\n"\n'
    )
    return header + "".join(f"\n#: app.py:1\nmsgid {source}\nmsgstr {target}\n" for source, target in quoted)


def each_language(name, content):
    return {name.format(language): content(texts) for language, texts in SENTENCES.items()}


def cues(template, opening="", quote=str):
    return lambda texts: (
        opening + "".join(template.format(n=n, text=quote(each)) for n, each in enumerate(texts, 1))
    )


ASS = "[Script Info]\nScriptType: v4.00+\n\n[V4+ Styles]\n\n[Events]\n"
LAYOUTS = {
    "lines": lambda: each_language("{}.txt", "\n".join),
    "lines-by-ending": lambda: each_language("train.{}", "\n".join),
    "lines-by-folder": lambda: each_language("{}/news.txt", "\n".join),
    "zip": lambda: {"a.zip": zipped(each_language("top/news_{}.txt", "\n".join))},
    "csv": lambda: {"a.csv": delimited(WIDE)},
    "tsv": lambda: {"a.tsv": delimited(WIDE, delimiter="\t")},
    "table-called-text": lambda: {"a.txt": delimited(WIDE, delimiter="\t")},
    "xlsx": lambda: {"a.xlsx": workbook(WIDE)},
    "jsonl": lambda: {"a.jsonl": json_lines({"translation": row} for row in WIDE)},
    "array": lambda: {"a.json": json.dumps(WIDE, indent=2)},
    "array-under-a-key": lambda: {"a.json": json.dumps({"version": 1, "data": WIDE})},
    "parquet": lambda: {"a.parquet": parquet(WIDE)},
    "pairs-csv": lambda: {"a.csv": delimited(PAIRS)},
    "pairs-xlsx": lambda: {"a.xlsx": workbook(PAIRS)},
    "pairs-jsonl": lambda: {"a.jsonl": json_lines(PAIRS)},
    "long-csv": lambda: {"a.csv": delimited(LONG, delimiter=";")},
    "long-jsonl": lambda: {"a.jsonl": json_lines(LONG)},
    "long-parquet": lambda: {"a.parquet": parquet(LONG)},
    "tmx": lambda: {"a.tmx": tmx()},
    "tmx-called-xml": lambda: {"a.xml": tmx()},
    "xliff-1": lambda: {f"{name}.xlf": xliff(name, 1) for name in ("th", "zh-TW")},
    "xliff-2": lambda: {f"app.{name}.xliff": xliff(name, 2) for name in ("th", "zh-TW")},
    "po": lambda: {f"{name}/LC_MESSAGES/app.po": po(name) for name in ("th", "zh-TW")},
    "locale": lambda: each_language(
        "{}.json",
        lambda texts: json.dumps(
            {"page": {f"k{n}": f"<b>{t}</b> {{name}}" for n, t in enumerate(texts)}}, indent=1
        ),
    ),
    "locale-of-an-extension": lambda: each_language(
        "_locales/{}/messages.json",
        lambda texts: json.dumps(
            {f"k{n}": {"message": t, "description": "A note"} for n, t in enumerate(texts)}
        ),
    ),
    "locales-in-one-file": lambda: {
        "a.json": json.dumps({name: dict(enumerate(texts)) for name, texts in SENTENCES.items()})
    },
    "srt": lambda: each_language(
        "film.{}.srt", cues("{n}\n00:00:0{n},000 --> 00:00:0{n},900\n<i>{text}</i>\n\n")
    ),
    "vtt": lambda: each_language(
        "film.{}.vtt",
        cues("NOTE aside\n\ncue-{n}\n00:0{n}.000 --> 00:0{n}.900\n<v Ann>{text}\n\n", "WEBVTT\n\n", escape),
    ),
    "ass": lambda: each_language(
        "film.{}.ass", cues("Dialogue: 0,0:00:0{n}.00,0:00:0{n}.90,Default,,0,0,0,,{{\\i1}}{text}\n", ASS)
    ),
}


@pytest.fixture
def save(tmp_path):
    """`save({name: content})` is the one file, or the folder of several."""

    def save(files, folder="corpus"):
        for name, content in files.items():
            (path := tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path if len(files) == 1 else tmp_path / folder

    return save


@pytest.fixture(params=LAYOUTS)
def layout(request):
    """The files of the same sentences, in each format in turn."""
    return LAYOUTS[request.param]()


@pytest.fixture
def sentences():
    return dict(zip(["eng_Latn", "tha_Thai", "zho_Hant"], SENTENCES.values(), strict=True))
