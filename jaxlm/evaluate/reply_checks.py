"""Checks of generated text that need no model: its language, loops, echoes, relevance and regional wording.

They count letters and UTF-8 bytes, not words or tokens, so they hold in every script and for every tokenizer.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

import numpy as np
import regex
from icu4py.breakers import WordBreaker
from scipy.sparse import csr_array

from jaxlm.corpus import Identifier
from jaxlm.corpus.identifier import Scrutiny
from jaxlm.evaluate.terms import opencc_terms
from jaxlm.fertility.chinese import to_traditional
from jaxlm.languages import UNKNOWN_LANGUAGE, find_language
from jaxlm.unicode import HAN, NO_SCRIPT, script_of

ENGLISH = "eng_Latn"
SHORT_BYTES = 40
"""A shorter reply may be only a name, so it is in another language only if the identifier is very sure."""
LIKELIEST = Scrutiny(shortest=1, excerpt=4000, least_confidence=1e-6)
VERY_SURE = Scrutiny(shortest=12, excerpt=4000, least_confidence=0.9)
CONFUSED_SHARE = 0.1
"""A language that the identifier finds in this share of the prompts cannot be told from theirs."""
PHRASE_BYTES = 12
LOOP_BYTES = 30
STEM_BYTES = 6
"""The length of the pieces by which two texts are compared: six Latin letters, or two Chinese characters."""
ALSO_TAIWANESE = (
    "支持 項目 設備 設置 聯繫 導入 導出 黑客 登錄 網絡 窗口 保存 審核 自行車 聲明 優化 用戶 分區 發送 調度 "
    "權限 類型 參數 擴展 運行 圖像 連接 添加 查看 局部 高端 綁定 創建 搜索 採樣 發佈 性能 禁用 全局 奔馳 "
    "交互 通信 刷新 字體 調製 截取 公元 拋出 腳本 註銷 臺積電 臺積公司 寶馬集團 榴蓮 涼菜 函數 變量 像素 "
    "拷貝 點擊 複印 觸摸 溢出 指針 映射 鏡像 組件 剪切 呼出 掛斷 持久性 詞組 重裝 萬象 格拉斯 布爾"
)
"""OpenCC lists these as mainland terms, but Taiwan writes them too, most in an everyday sense."""

_CODE_BLOCK = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_REPETITION = re.compile(r"(.{1,200}?)\1{2,}")
_NUMBER = re.compile(r"\W{0,3}\d[\d\W]{0,20}")


def in_language(
    replies: Sequence[str], prompts: Sequence[str], language: str, identifier: Identifier
) -> list[bool]:
    """Whether each reply is in the language and script of the prompts. A bare number always is."""
    sample = "\n".join(prompts)
    script = language[4:8] if find_language(language) else script_of(sample)
    found, counts = identifier(sample), Counter(identifier.identify(prompts))
    alike = {found, *(label for label in counts if counts[label] >= CONFUSED_SHARE * len(prompts))}
    accepted = alike - {ENGLISH, UNKNOWN_LANGUAGE} | {language, language[:8]}
    if found not in (language[:8], ENGLISH):  # the identifier lacks the language, so the prompts teach it
        identifier = replace(identifier, samples=(*identifier.samples, (language, sample)))
        accepted.add(UNKNOWN_LANGUAGE)

    texts = [_CODE_BLOCK.sub(" ", reply).strip() or reply.strip() for reply in replies]
    guesses = zip(identifier.identify(texts, LIKELIEST), identifier.identify(texts, VERY_SURE), strict=True)

    def is_right(text: str, likeliest: str, very_sure: str) -> bool:
        own = script_of(text)
        if own == NO_SCRIPT:
            return bool(_NUMBER.fullmatch(text))
        if own == "Hani":  # characters that Traditional, Simplified and Japanese share
            return script in (*HAN, "Jpan")
        is_unsure = len(text.encode()) < SHORT_BYTES and very_sure == UNKNOWN_LANGUAGE
        is_english = likeliest == ENGLISH and len(text.split()) > 2  # what most models fall back on
        return own == script and (likeliest in accepted or (is_unsure and not is_english))

    return [is_right(text, *guess) for text, guess in zip(texts, guesses, strict=True)]


def loops(reply: str) -> bool:
    """Whether over half of the reply repeats what it has said, or a phrase comes three times in a row."""
    letters = _letters(reply)  # without the numbers of a list, whose items may be all the same
    if any(len(found[0].encode()) >= LOOP_BYTES for found in _REPETITION.finditer(letters)):
        return True
    pieces = (_pieces(text, PHRASE_BYTES) for text in (letters, reply))
    return any(len(each) > PHRASE_BYTES and 2 * len(set(each)) < len(each) for each in pieces)


def echoes(reply: str, prompt: str) -> bool:
    """Whether the reply gives the prompt back. Restating a question in order to answer it is no echo."""
    said, asked = _folded(reply), _folded(prompt)
    is_quoted = said.startswith(asked) or (asked in said and 2 * len(asked) >= len(said))
    if said == asked or (is_quoted and len(asked.encode()) > PHRASE_BYTES):
        return True
    own, given = _letters(reply), _letters(prompt)
    if len(own.encode()) < STEM_BYTES or 2 * len(own) < len(given):
        return len(own.encode()) >= SHORT_BYTES and given.startswith(own)  # a long prompt, cut off
    if own.endswith(given) and 2 * len(given) > len(own):
        return True
    known = set(_pieces(given, STEM_BYTES))
    is_known = [piece in known for piece in _pieces(own, STEM_BYTES)]
    copied = np.mean(np.convolve(is_known, np.ones(STEM_BYTES)) > 0)
    asks_back = said[-1] in "?？؟" and said[-1] == asked[-1]
    return bool(copied >= (0.7 if asks_back else 0.95))


def belonging(replies: Sequence[str], prompts: Sequence[str]) -> list[float]:
    """For each reply, the share of the other prompts that it resembles less than its own. A tie counts half.

    Resemblance is the cosine of TF-IDF vectors. Any reply that ignores its prompt averages 0.5. An echo
    or a loop gets 0.5 too, since repeating the prompt's words would otherwise win.
    """
    has = stem_matrix([*prompts, *replies])
    asked, said = has[: len(prompts)], has[len(prompts) :]
    weights = np.log((1 + len(prompts)) / (1 + asked.sum(axis=0))) ** 2
    norms = np.sqrt(np.maximum(asked @ weights, 1e-9))

    def rank(index: int) -> float:
        if echoes(replies[index], prompts[index]) or loops(replies[index]):
            return 0.5
        similarities = np.round(asked @ (said[[index]].toarray()[0] * weights) / norms, 9)
        margins = similarities[index] - np.delete(similarities, index)
        return float((np.sign(margins).mean() + 1) / 2)

    return [rank(index) for index in range(len(replies))]


def stem_matrix(texts: Sequence[str]) -> csr_array:
    """Texts × stems, with 1 where a text has the stem. A stem is `STEM_BYTES` of its words, in any case."""
    words = (" ".join(regex.findall(r"[\p{L}\p{M}\p{N}]+", _folded(text))) for text in texts)
    columns: dict[bytes, int] = {}
    features = [
        sorted({columns.setdefault(piece, len(columns)) for piece in _whole_pieces(text)}) for text in words
    ]
    starts = np.cumsum([0, *map(len, features)])
    indices = np.array([column for own in features for column in own], np.int64)
    return csr_array((np.ones(len(indices)), indices, starts), (len(texts), len(columns)))


def mainland_terms(reply: str, prompt: str) -> list[str]:
    """The reply's mainland Chinese terms, in either script, except those that the prompt has."""
    text, given = to_traditional(reply), to_traditional(prompt)
    edges = set(accumulate(map(len, WordBreaker(text, "")), initial=0))  # 內存 is not in 國內存在
    whole_words = (found[0] for found in _mainland_pattern().finditer(text) if edges.issuperset(found.span()))
    return [term for term in dict.fromkeys(whole_words) if term not in given]


@cache
def _mainland_pattern() -> re.Pattern[str]:
    pairs = {to_traditional(term.words[1]): term.words[0] for term in opencc_terms().terms}
    terms = {term for term, taiwanese in pairs.items() if term != taiwanese} - set(ALSO_TAIWANESE.split())
    return re.compile("|".join(map(re.escape, sorted(terms, key=len, reverse=True))))


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _letters(text: str) -> str:
    return regex.sub(r"[^\p{L}\p{M}]+", "", _folded(text))


def _pieces(text: str, size: int) -> list[bytes]:
    """Every run of this many bytes."""
    data = text.encode()
    return [data[start : start + size] for start in range(len(data) - size + 1)]


def _whole_pieces(text: str) -> list[bytes]:
    """Those of `STEM_BYTES` that start at a character."""
    return [piece for piece in _pieces(f" {text} ", STEM_BYTES) if piece[0] & 0xC0 != 0x80]
