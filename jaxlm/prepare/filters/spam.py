"""Spam: advertisements for the usual wares, keyword stuffing and lists of links."""

import re

import re2

from jaxlm.corpus import Document
from jaxlm.prepare.filters.pages import site_of
from jaxlm.prepare.filters.protocol import Dropped

# News about gambling or fraud has these words too, so what counts is how much of the text they are.
_WARES = (
    r"\b(?:casinos?|slots?|jackpots?|poker|baccarat|roulette|blackjack|betting|sportsbook|free spins|togel"
    r"|judi|gacor|maxwin|bahis|deneme bonusu|viagra|cialis|levitra|no prescription|pharmacy|diet pills"
    r"|weight loss|payday loans?|no credit check|fast cash|make money|get rich|work from home|forex"
    r"|binary options|porno?|xxx|escorts?|hot singles|sex cams?|replica|backlinks|essay writing)\b"
    "|娛樂城|娱乐城|百家[樂乐]|老虎[機机]|博弈|博彩|[賭赌][場场]|真人(?:荷官|視訊|视讯|娛樂|娱乐)|六合彩"
    "|[時时]{2}彩|捕[魚鱼][機机]|[體体]育投注|運彩|棋牌|彩票|[輪轮][盤盘]|德州[撲扑]克|外送茶|援交"
    "|[約约]炮|一夜情|成人(?:影片|視頻|视频)|無碼|无码|色情|威而鋼|犀利士|伟哥|[壯壮][陽阳]|春[藥药]"
    "|[減减]肥[藥药]|小[額额](?:借款|[貸贷]款)|借[錢钱]|免[聯联][徵征]|[無无免]抵押|信用瑕疵"
    "|代[開开][發发]票|[辦办][證证]|高仿|[論论]文代[寫写]|[飆飙]股|在家(?:兼[職职]|[賺赚][錢钱])"
    "|[網网][賺赚]|カジノ|出会い系|バイアグラ|카지노|바카라|토토|먹튀|슬롯"
    "|สล็อต|บาคาร่า|คาสิโน|แทงบอล|เว็บตรง|nhà cái|cá cược|nổ hũ|tài xỉu"
    "|казино|игровые автоматы|букмекер|виагра|займ|كازينو|مراهنات"
)
_PITCHES = (
    r"\b(?:click here|(?:buy|order|join|play|call|apply|register) (?:now|today)|sign up|cheap(?:est)?"
    r"|bonus(?:es)?|free|best (?:online|prices?)|no deposit|guaranteed|limited (?:time )?offer|discount"
    r"|win big|daftar|situs)\b"
    "|立即(?:註冊|注册|加入|點擊|点击|購買|购买|下注|[撥拨]款)|[註注][冊册][就即]?送|首[儲存充]"
    "|[體体][驗验]金|返水|彩金|出金|秒到[帳账]|加入? ?(?:line|賴|微信|qq)|[點点][擊击]|[穩稳][賺赚]"
    "|保[證证](?:[獲获]利|[過过]件)|[當当]日[撥拨]款|快速[過过]件|[優优]惠|免[費费]|限[時时]"
    "|[貨货]到付款|日[賺赚]|月入|今すぐ|無料|ボーナス|가입|보너스|สมัคร|โบนัส|เครดิตฟรี"
    "|khuyến mãi|đăng ký|бонус|бесплатно"
)
_WARE, _PITCH = (re2.compile(f"(?i){terms}") for terms in (_WARES, _PITCHES))
_LINK = re.compile(r"https?://[!-~]+")
_SEPARATORS = str.maketrans(dict.fromkeys(",，、|;；/", " "))
FEWEST_TERMS, FEWEST_LINKS, WORDS_BYTES = 3, 5, 30
FEWEST_WITHOUT_PITCH = 12
FEWEST_WORDS, WINDOW_WORDS = 30, 100


def remove_spam(document: Document) -> str | Dropped:
    """The text without lines of spam, such as comments. A document that is mostly spam is dropped."""
    text = document.text
    if _is_link_list(text) or (site_of(document) and _is_stuffed(text)):
        return Dropped("spam")
    if not _WARE.search(text):
        return text
    rest = "\n".join(line for line in text.split("\n") if not _is_advertisement(line))
    return Dropped("spam") if 2 * len(rest) < len(text) or _is_advertisement(rest) else rest


def _is_advertisement(text: str) -> bool:
    wares = _WARE.findall(text)
    if not wares:
        return False
    pitches = _PITCH.findall(text)
    terms = [term.lower() for term in wares + pitches]
    if not pitches and len(terms) < FEWEST_WITHOUT_PITCH:  # a report lists a few wares too
        return False
    least_share = 0.15 if len(set(pitches)) > 1 else 0.3
    return len(set(terms)) >= FEWEST_TERMS and sum(map(len, terms)) >= least_share * len(text)


def _is_link_list(text: str) -> bool:
    """Whether it is mostly addresses, with no more than a few words to each."""
    if text.count("://") < FEWEST_LINKS:
        return False
    rest, links = _LINK.subn("", text)
    return len(rest.encode()) < min(WORDS_BYTES * links, len(text.encode()) / 2)


def _is_stuffed(text: str) -> bool:
    """Whether its start, middle and end are each a few words over and over, in any order."""

    def is_repetitive(start: int) -> bool:
        words = text[start : start + 10 * WINDOW_WORDS].translate(_SEPARATORS).split()[:WINDOW_WORDS]
        return len(words) >= FEWEST_WORDS and sum(map(len, set(words))) < 0.3 * sum(map(len, words))

    last = max(0, len(text) - 10 * WINDOW_WORDS)
    return all(map(is_repetitive, (0, last // 2, last)))
