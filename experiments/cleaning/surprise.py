"""A filter of one's own: drop the documents that a language model finds too surprising.

SCORER=runs/cleaning/cleaned-0 jaxlm clean crawl.jsonl --out clean.jsonl --filters surprise:drop_surprising
"""

import math
import os
from functools import cache

import jaxlm
from jaxlm.prepare import Dropped

SCORER = os.environ["SCORER"]
MOST_BITS_PER_BYTE = 3.5  # a little above the 95th percentile of real prose
CHARACTERS = 120


@cache
def model():
    """Loaded once in each worker, when it is first needed."""
    return jaxlm.load(SCORER)


def bits_per_byte(texts):
    """Of an extract from the middle of each text, since a title is surprising in any document."""
    extracts = [text[max(0, len(text) - CHARACTERS) // 2 :][:CHARACTERS] for text in texts]
    scores = jaxlm.score(model(), extracts)
    return [
        -each.log_prob / math.log(2) / len(text.encode()) for each, text in zip(scores, extracts, strict=True)
    ]


def drop_surprising(documents):
    scores = bits_per_byte([document.text for document in documents])
    return [
        document if score <= MOST_BITS_PER_BYTE else Dropped("surprising")
        for document, score in zip(documents, scores, strict=True)
    ]


# jaxlm sees edits to this file by itself. This tells it what else the filter depends on.
drop_surprising.fingerprint = SCORER
