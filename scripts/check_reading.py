"""Measure the document readers and the language identifier on real text, for docs/reading.md.

python scripts/check_reading.py manual /usr/share/debian-reference zh-tw   # from debian-reference-zh-tw
python scripts/check_reading.py identify ntrex128
python scripts/check_reading.py teach ntrex128
python scripts/check_reading.py labelled flores200
"""

import gzip
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from jaxlm.corpus import CorpusConfig, Identifier, load_parallel, read_documents
from jaxlm.corpus.naive_bayes import load_naive_bayes


def squeezed(text: str) -> str:
    """The editions differ in their spaces and quotation marks."""
    return re.sub(r"[\s\"'“”‘’`]", "", text)


def manual(folder: str, language: str) -> None:
    """How many prose sentences of the text edition come out of the HTML and the PDF, each on one line."""
    plain = gzip.decompress(Path(folder, f"debian-reference.{language}.txt.gz").read_bytes()).decode()
    paragraphs = [
        each for each in re.split(r"\n\s*\n", plain) if not re.search(r"[|│]|--|\d\. |\$ |# ", each)
    ]
    sentences = {
        squeezed(re.sub(r"^ ?([*+o]|\^\[\d+\]) ", "", sentence))  # without a list's bullet
        for paragraph in paragraphs
        for sentence in re.findall(r".+?(?:。|\.(?= [A-Z]|$))", " ".join(paragraph.split()))
        if len(sentence.encode()) >= 45
    }
    for pattern in f"*.{language}.html", f"debian-reference.{language}.pdf":
        start = time.process_time()
        text = "\n".join(each.text for each in read_documents(CorpusConfig(files=f"{folder}/{pattern}")))
        seconds, lines = time.process_time() - start, "\n".join(map(squeezed, text.split("\n")))
        found = sum(sentence in lines for sentence in sentences)
        tags = len(re.findall(r"</?(?:div|span|p|td|tr|a|code|table)\b[^<>]*>|&nbsp;", text))
        heads = len(re.findall(r"(?m)\b\d+ / \d{3}$", text))
        contents = len(re.findall(r"(?m)(\. ){4}|^\d+\.\d+\. .*\n\d+\.\d+\.", text))
        print(
            f"{pattern}: {found:,} of {len(sentences):,} sentences ({found / len(sentences):.1%}) "
            f"in {seconds:.1f} s; {tags} tags, {heads} running heads, {contents} lines of contents"
        )


def identify(name: str) -> None:
    """Articles, shuffled and unlabelled. One is right if nearly all of it gets its language and script."""
    corpus, identifier = load_parallel(name), Identifier()
    known = {label[:3] for label in load_naive_bayes().labels}
    articles = [(language, text) for language in corpus.lines for text in corpus.documents(language)]
    random.Random(0).shuffle(articles)
    start, outcomes = time.process_time(), defaultdict(Counter)
    for first in range(0, len(articles), 256):
        batch = articles[first : first + 256]
        for (language, text), parts in zip(batch, identifier.split([text for _, text in batch]), strict=True):
            label, largest = max(parts, key=lambda part: len(part[1]))
            outcomes[language][label if len(largest) > 0.9 * len(text) else "split"] += 1
    megabytes = sum(len(text.encode()) for _, text in articles) / 1e6
    print(f"{megabytes / (time.process_time() - start):.1f} MB/s on one core")
    for title, is_known in ("known", True), ("unknown", False):
        own = {
            language: counts for language, counts in outcomes.items() if (language[:3] in known) == is_known
        }
        total = sum(counts.total() for counts in own.values())
        right = sum(counts[language[:8]] for language, counts in own.items())
        unsure = sum(counts["und"] for counts in own.values())
        print(
            f"{len(own)} {title} varieties, {total:,} articles: "
            f"{right / total:.2%} right, {unsure / total:.2%} und"
        )
        for language, counts in sorted(own.items()):
            if counts[language[:8]] < 0.97 * counts.total() or language[:3] == "zho":
                print(f"  {language}: {dict(counts.most_common(3))}")


def teach(name: str) -> None:
    """Each variety that the model lacks is taught from five articles. All are tried on 40 others."""
    corpus, known = load_parallel(name), {label[:3] for label in load_naive_bayes().labels}
    taught = [language for language in corpus.lines if language[:3] not in known]
    identifier = Identifier(samples=tuple((each, "\n".join(corpus.documents(each)[:5])) for each in taught))
    for title, languages in ("taught", taught), ("known", sorted(corpus.lines.keys() - taught)):
        found = {each: Counter(identifier.identify(corpus.documents(each)[-40:])) for each in languages}
        right = {each: found[each][each if each in taught else each[:8]] for each in languages}
        print(f"{title}: {sum(right.values()) / 40 / len(languages):.1%} right")
        print({each: found[each].most_common(2) for each in languages if right[each] < 36})


def labelled(name: str) -> None:
    """The share of each language's bytes that `jaxlm clean` keeps under that language's label."""
    corpus, kept = load_parallel(name), Counter()
    with TemporaryDirectory() as folder:
        Path(folder, "in").mkdir()
        for language in corpus.lines:
            records = (json.dumps({"text": text}) + "\n" for text in corpus.documents(language))
            Path(folder, "in", f"{language}.jsonl").write_text("".join(records))
        command = [sys.executable, "-m", "jaxlm", "clean", f"{folder}/in", "--out", f"{folder}/out.jsonl"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        with open(f"{folder}/out.jsonl", encoding="utf-8") as lines:
            for record in map(json.loads, lines):
                if record["language"] == Path(record["source"]).stem:
                    kept[record["language"]] += len(record["text"].encode())
    shares = {
        language: kept[language] / len("".join(corpus.documents(language)).encode())
        for language in corpus.lines
    }
    print(
        f"{sum(share >= 0.98 for share in shares.values())} of {len(shares)} languages keep 98%. The least:"
    )
    for language in sorted(shares, key=shares.get)[:8]:
        print(f"  {language}: {shares[language]:.2%}")


if __name__ == "__main__":
    {"manual": manual, "identify": identify, "teach": teach, "labelled": labelled}[sys.argv[1]](*sys.argv[2:])
