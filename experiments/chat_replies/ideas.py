"""What does each idea give a chat model's Turkish replies, in 24 steps? Each call adds a row to ideas.json.

python experiments/chat_replies/ideas.py $JAXLM_DATA/wikipedia/tur_Latn.jsonl.gz IDEA
"""

import argparse
import json
import random
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

import jaxlm
from jaxlm.adapt import faults
from jaxlm.adapt.chat_writer import ChatWriter
from jaxlm.adapt.exchanges import Exchange
from jaxlm.adapt.sentence_pairs import related_sentences, sample_sentences
from jaxlm.adapt.synthetic import corpus_sequences
from jaxlm.data import DataConfig, TokenizedDocuments
from jaxlm.data.mixture import Mixture
from jaxlm.evaluate.journal import Journal
from jaxlm.evaluate.replies import RUN_REPLY_TOKENS, ReplyTest
from jaxlm.evaluate.reply_prompts import Prompt
from jaxlm.model import LanguageModel
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.objectives import unlikelihood
from jaxlm.prepare.framing import boundaries
from jaxlm.train import OptimizerConfig, TrainConfig, Trainer
from jaxlm.train.allocator import reuse_step_memory
from jaxlm.train.loop import Feed, train
from jaxlm.train.tuning import with_model_settled

HERE = Path(__file__).parent
CHAT, BASE, LARGER = (f"HuggingFaceTB/SmolLM2-{each}" for each in ("135M-Instruct", "135M", "360M-Instruct"))
IDEAS = ("nothing", "raw", "chat_vector", "larger_writer", "continue", "pairs", "no_margin", "margin")
LANGUAGE, STEPS, SEQUENCES, LENGTH, CHATS = "tur_Latn", 24, 4, 256, 400
OPTIMIZER = OptimizerConfig(
    **{"learning_rate": 1e-4, "warmup_steps": 2, "schedule": "wsd", "decay_fraction": 0.6},
    **{"final_fraction": 0, "weight_decay": 0, "beta1": 0, "beta2": 0.99, "interpolation": 0.7},
)


def trained(model: LanguageModel, documents: TokenizedDocuments) -> LanguageModel:
    """As `adapt` would train it, but on one source and without replay."""
    mixture = Mixture({"text": documents}, DataConfig(), LENGTH, SEQUENCES)
    settings, mesh = TrainConfig(steps=STEPS, batch_size=SEQUENCES), make_mesh(MeshConfig())
    trainer = Trainer(model.config, OPTIMIZER, settings, mesh, objective=unlikelihood.Unlikelihood())
    trainer = with_model_settled(trainer, SEQUENCES, LENGTH, None)
    feed = Feed(lambda step, shard, _: mixture.part(step, *shard))
    return replace(model, params=train(trainer, trainer.init(model.params), feed))


def halves(sentence: str) -> Exchange:
    words = sentence.split()
    return Exchange(" ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :]))


def try_idea(idea: str, texts: list[str], held_out: list[str]) -> dict:
    model = jaxlm.load(CHAT, dtype="float32")
    tokenizer, (start, end) = model.tokenizer, boundaries(model.tokenizer)
    raw = TokenizedDocuments.from_lists([start + tokenizer.encode(text) + end for text in texts])
    sentences = sample_sentences(raw, tokenizer, seed=0)
    if idea == "larger_writer":
        return {"fluency": ChatWriter(jaxlm.load(LARGER), LANGUAGE, sentences).fluency()}
    if idea == "raw":
        model = trained(model, raw)
    elif idea == "chat_vector":
        base = jaxlm.load(BASE, dtype="float32")
        start, end = boundaries(base.tokenizer)
        raw = TokenizedDocuments.from_lists([start + tokenizer.encode(text) + end for text in texts])
        model = jaxlm.add_difference(trained(base, raw), model, base)
    elif idea != "nothing":
        if idea in ("continue", "pairs"):
            faults.ECHO_SHARE = faults.LOOP_SHARE = 0
        if idea == "no_margin":
            unlikelihood.MARGIN = 0
        chats = map(halves, sentences) if idea == "continue" else related_sentences(sentences, tokenizer)
        made = corpus_sequences(tokenizer, islice(chats, CHATS), np.random.default_rng(0))
        made = [each for each in made if len(each[0]) <= LENGTH]
        model = trained(model, TokenizedDocuments.from_lists(*zip(*made, strict=True)))

    prompts = (HERE / "model_written.tr.txt").read_text().splitlines()
    prompts += [text for text in held_out[100:] if 40 < len(text.encode()) < 120][:16]
    test = ReplyTest({LANGUAGE: [Prompt.of(text, LANGUAGE) for text in prompts]}, RUN_REPLY_TOKENS)
    (score,) = jaxlm.bits_per_byte(model, {LANGUAGE: held_out[:50]}, context=LENGTH)
    rows = test.run(model, LENGTH, Journal())
    return {row["metric"]: row["value"] for row in rows} | {"bits_per_byte": score.items.value}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("idea", choices=IDEAS)
    given, results = parser.parse_args(), HERE / "ideas.json"
    reuse_step_memory()
    texts = [each.text for each in jaxlm.read_documents(jaxlm.CorpusConfig(files=given.text))]
    random.Random(0).shuffle(texts)
    row = {given.idea: try_idea(given.idea, texts[300:], texts[:300])}
    print(row)
    kept = json.loads(results.read_text()) if results.exists() else {}
    results.write_text(json.dumps(kept | row, indent=1) + "\n")


if __name__ == "__main__":
    main()
