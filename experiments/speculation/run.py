"""How much of what a poor tokenizer costs a language do n-gram drafts win back?"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxlm
from jaxlm.corpus import load_parallel
from jaxlm.data import bucket
from jaxlm.generate import generate
from jaxlm.generate.speculation import ngram_drafts
from jaxlm.progress import track
from jaxlm.report.figures import COLORS, FAINT, paper_figure, save_figure
from jaxlm.tokenizers import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
TOKENIZERS = {"SmolLM2": MODEL, "o200k_base": "o200k_base"}
LANGUAGES = {
    "eng_Latn": "English",
    "spa_Latn": "Spanish",
    "rus_Cyrl": "Russian",
    "zho_Hant": "Chinese (Traditional)",
    "hin_Deva": "Hindi",
    "tha_Thai": "Thai",
    "amh_Ethi": "Amharic",
    "tam_Taml": "Tamil",
}
DRAFTS, DOCUMENTS, LINES = 7, 30, 8
SAMPLES, PROMPT_TOKENS, REPLY_TOKENS = 3, 128, 128


@jax.jit
def replay(text, start, end):
    """Drafts change no token, so the passes that a reply takes follow from its tokens alone."""

    def one_pass(carry):
        length, passes = carry
        (drafts,), _ = ngram_drafts(text[None], length[None], DRAFTS)
        accepted = jnp.cumprod(drafts == text[length + jnp.arange(DRAFTS)]).sum()
        return length + 1 + accepted, passes + 1

    return jax.lax.while_loop(lambda carry: carry[0] < end, one_pass, (start + 1, 1))[1]


def passes(ids, prompt_tokens=0):
    return int(replay(np.pad(ids, (0, bucket(len(ids), 256) - len(ids))), prompt_tokens, len(ids)))


def on_real_text(documents):
    rows = []
    for name, source in TOKENIZERS.items():
        tokenizer = load_tokenizer(source)
        for language, texts in track(documents.items(), name, len(documents)):
            encoded = tokenizer.encode_batch(texts)
            counts = {"tokens": sum(map(len, encoded)), "passes": sum(map(passes, encoded))}
            rows.append({"text": "NTREX", "tokenizer": name, "language": language} | counts)
            rows[-1]["tokens_per_character"] = round(counts["tokens"] / sum(map(len, texts)), 3)
    return rows


def on_samples(documents):
    model, languages = jaxlm.load(MODEL), np.repeat(list(documents), SAMPLES)
    prompts = [
        model.encode_prompt(text)[:PROMPT_TOKENS] for texts in documents.values() for text in texts[:SAMPLES]
    ]
    replies = generate(model, prompts, max_new_tokens=REPLY_TOKENS, temperature=1, end_ids=()).completions
    counts = np.array([passes([*p, *reply.ids], len(p)) for p, reply in zip(prompts, replies, strict=True)])
    return [
        {"text": "sampled", "tokenizer": "SmolLM2", "language": language, "tokens": SAMPLES * REPLY_TOKENS}
        | {"passes": int(counts[languages == language].sum()), "tokens_per_character": None}
        for language in documents
    ]


def draw(rows, stem):
    with paper_figure(8, 3.4) as figure:
        panels = figure.subplots(1, len(TOKENIZERS), sharex=True, sharey=True)
        for axes, name in zip(panels, TOKENIZERS, strict=True):
            own = [row for row in rows if (row["text"], row["tokenizer"]) == ("NTREX", name)]
            labels = [LANGUAGES[row["language"]] for row in own]
            plain, drafted = ([row[key] / own[0]["tokens"] for row in own] for key in ("tokens", "passes"))
            bars = axes.barh(labels, plain, color=FAINT, label="without drafts")
            axes.barh(labels, drafted, color=COLORS[0], label="with n-gram drafts")
            axes.bar_label(
                bars, [f"{a:.1f} → {b:.1f}" for a, b in zip(plain, drafted, strict=True)], padding=3
            )
            axes.set(title=name, xlabel="Forward passes ÷ English without drafts")
            axes.margins(x=0.25)
        panels[0].invert_yaxis()
        panels[-1].legend(loc="upper right")
        save_figure(figure, stem, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    stem = parser.parse_args().out / "passes"
    corpus = load_parallel("ntrex128", LANGUAGES)
    documents = {
        language: ["\n".join(text.split("\n")[:LINES]) for text in corpus.documents(language)[:DOCUMENTS]]
        for language in LANGUAGES
    }
    rows = on_real_text(documents) + on_samples(documents)
    draw([row | {"tokens_per_pass": round(row["tokens"] / row["passes"], 3)} for row in rows], stem)
    print(f"Wrote {stem}.png, .pdf and .csv")


if __name__ == "__main__":
    main()
