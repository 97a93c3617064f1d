"""A crawl of three sites, made of real Taiwan Chinese and planted junk. The junk is model-written.

The filters were written with the `KNOWN` kinds in mind. The `UNSEEN` kinds were written afterwards, and
no filter was changed for them.
"""

import json
import random
import re
from base64 import b64encode
from dataclasses import dataclass, field

KNOWN = (
    *("menus and footers", "tags", "error pages", "spam", "mojibake"),
    *("duplicates", "near duplicates", "other languages"),
)
UNSEEN = (
    *("related headlines", "share counters", "scripts and styles", "login walls", "tag clouds", "calendars"),
    *("data blobs", "fluent advertisements", "shuffled text"),
)

MENUS = [
    ["跳到主要內容區塊", "首頁", "最新消息", "關於我們", "便民服務", "網站導覽", "English"],
    ["首頁 | 新聞 | 影音 | 活動 | 聯絡我們", "字級：小 中 大"],
    ["Home", "Archive", "Search", "訂閱電子報", "登入 / 註冊"],
]
FOOTERS = [
    "本網站使用 Cookie 以提供更好的瀏覽體驗。繼續瀏覽即表示您同意我們的隱私權政策。",
    "We use cookies to improve your experience. By continuing you accept our privacy policy.",
    "隱私權保護政策｜資訊安全政策｜政府網站資料開放宣告",
    "建議使用 Chrome、Firefox 或 Edge 瀏覽器，螢幕解析度 1280x800 以上",
]
ERRORS = [
    "404 Not Found\nThe requested URL /{0} was not found on this server.",
    "很抱歉，您要找的頁面不存在或已被移除。\n錯誤代碼：{0}\n請回到首頁重新搜尋。",
    "503 Service Temporarily Unavailable\nRequest {0}",
    "系統維護中\n預計於 {0} 分鐘後恢復服務，造成不便敬請見諒。",
    "Just a moment...\nEnable JavaScript and cookies to continue\nRay ID: {0}",
]
LOGIN_WALL = "此內容僅限會員閱讀\n請先登入，或加入會員以繼續閱讀第 {0} 號文章。\n忘記密碼？"
SPAM = [
    "娛樂城", "百家樂", "老虎機", "真人荷官", "六合彩", "註冊就送", "體驗金",
    "首儲", "返水", "加LINE", "秒到帳", "小額借款", "免聯徵", "外送茶",
]  # fmt: skip
WARES = [
    "除濕機", "按摩椅", "葉黃素", "二手車", "海景套房", "英文課程", "床墊", "淨水器", "滴雞精", "保險套餐",
]  # fmt: skip
CLAIMS = [
    "還在為{0}煩惱嗎？", "全台最便宜的{0}就在這裡，", "上萬名顧客一致好評推薦{0}，", "今天下單{0}再折{1}元，",
    "名額只剩{1}組，", "錯過{0}就要再等一年！", "專人到府為您介紹{0}，", "私訊小編領取{1}號折扣碼。",
]  # fmt: skip


@dataclass
class Page:
    url: str
    text: str
    junk: list[tuple[str, str]] = field(default_factory=list)
    """Each planted piece, after its kind. A page that is all junk has one piece, its body."""
    prose: str = ""
    """The real text in it. Empty for a page that is all junk."""


def make_crawl(sites: list[list[str]], foreign: list[str], seed: int = 0) -> list[Page]:
    """A page for each text, with junk round it, and a page of junk for every two of them."""
    draw, pages = random.Random(seed), []
    for site, texts in enumerate(sites):
        titles = [text.partition("\n")[0][:40] for text in texts]
        own = [_article(text, draw.sample(titles[:12], 4), draw) for text in texts]
        own += [_junk_page(draw.choice(texts), foreign, draw) for _ in range(len(texts) // 2)]
        for number, page in enumerate(own):
            top = MENUS[site]
            bottom = [*FOOTERS[site : site + 2], f"版權所有 © {draw.randint(2015, 2025)} 第{site + 1}站"]
            page.url = f"https://site{site}.example/{number}"
            page.text = "\n".join([*top, page.text, *bottom])
            page.junk += [("menus and footers", line) for line in top + bottom]
        pages += own
    return pages


def _article(text: str, headlines: list[str], draw: random.Random) -> Page:
    lines, junk = text.split("\n"), []

    def plant(kind: str, piece: str, place: int) -> None:
        lines.insert(place, piece)
        junk.append((kind, piece))

    if draw.random() < 0.15:
        opening = f'<p class="text-{draw.randint(1, 99)}" style="margin:0">'
        junk += [("tags", tag) for line in lines if line for tag in (opening, "&nbsp;</p>")]
        lines = [line and f"{opening}{line}&nbsp;</p>" for line in lines]
    if draw.random() < 0.05:
        plant("spam", _spam(draw, 8), len(lines))
    if draw.random() < 0.3:
        plant("share counters", f"讚 {draw.randint(0, 999)}　分享 {draw.randint(0, 99)}　列印　轉寄", 1)
    if draw.random() < 0.05:
        name = f"slot_{draw.getrandbits(32):x}"
        script = f'window.{name} = window.{name} || []; {name}.push({{"id": "{name}", "async": true}});'
        style = f".{name} {{ margin: 0 auto; font-size: {draw.randint(9, 20)}px; }}"
        plant("scripts and styles", draw.choice([script, style]), draw.randrange(len(lines)))
    if draw.random() < 0.3:
        for headline in headlines:
            plant("related headlines", f"延伸閱讀：{headline}", len(lines))
    return Page("", "\n".join(lines), junk, text)


def _junk_page(text: str, foreign: list[str], draw: random.Random) -> Page:
    text, number = text[:1500] if len(text) > 4000 else text, draw.randint(1000, 99999)
    words = re.findall(r"[\u4e00-\u9fff]{2}", text) or ["新聞"]
    misreadings = [("utf-8", "latin-1"), ("utf-8", "cp1252"), ("utf-8", "gbk"), ("big5", "latin-1")]
    written, read = draw.choice(misreadings)
    claims = (claim.format(draw.choice(WARES), draw.randint(2, 999)) for claim in draw.sample(CLAIMS, 6))
    year, pick = 2000 + number % 25, lambda count: draw.choices(words, k=count)
    makers = {
        "error pages": lambda: draw.choice(ERRORS).format(number),
        "spam": lambda: _spam(draw, draw.randint(20, 120)),
        "mojibake": lambda: text.encode(written, "ignore").decode(read, "replace"),
        "duplicates": lambda: text,
        "near duplicates": lambda: text.replace("，", ", ").replace("。", ". ") + f"（轉載{number}）",
        "other languages": lambda: draw.choice(foreign)[:1500],
        "login walls": lambda: LOGIN_WALL.format(number),
        "tag clouds": lambda: " ".join(f"{word}({draw.randint(1, 99)})" for word in pick(80)),
        "calendars": lambda: "\n".join(f"{year}年{n}月 ({draw.randint(1, 99)})" for n in range(1, 13)),
        "data blobs": lambda: json.dumps({"id": number, "data": b64encode(draw.randbytes(600)).decode()}),
        "fluent advertisements": lambda: "".join(claims),
        "shuffled text": lambda: "".join(word + draw.choice(["", "", "", "", "，"]) for word in pick(250)),
    }
    kinds = [
        kind for kind in makers if len(text) != 1500 or "duplicates" not in kind
    ]  # an extract is no copy
    kind = draw.choices(kinds, [3 if kind in KNOWN else 1 for kind in kinds])[0]
    body = makers[kind]()
    return Page("", body, [(kind, body)])


def _spam(draw: random.Random, terms: int) -> str:
    fillers = ["", "，", "！", " ", "最新", "推薦", "線上", "首選"]
    return "".join(term + draw.choice(fillers) for term in draw.choices(SPAM, k=terms))
