"""Error pages: what a server or a bot check sent in the place of the page that was asked for."""

import re

import re2
from rich.cells import cell_len

from jaxlm.corpus import Document
from jaxlm.prepare.filters.pages import site_of
from jaxlm.prepare.filters.protocol import Dropped

LONGEST_PAGE, LONGEST_OTHER_TEXT = 800, 400
"""In terminal columns, of which a Chinese character takes two. A longer text is about errors, and not one."""

_STATUS = r"\b(?:40[0134]|410|429|50[0234]|52[0-6])\b"
_MESSAGES = (
    rf"{_STATUS}\W{{0,4}}(?:error|not found|forbidden|bad |unauthori|too many|service |gateway|internal)",
    rf"(?:error|erreur|fehler|errore?|erro|hata|http)(?: code)?[\s:-]{{0,3}}{_STATUS}",
    rf"(?:ошибка|錯誤|错误|エラー|오류|خطأ)[\s:：-]{{0,3}}{_STATUS}",
    r"(?:page|url)\b[^.\n]{0,50}(?:not (?:be )?found|(?:can.?t|cannot) be found|does(?: not|n.t) exist)",
    r"(?:can.?t|cannot|could(?: not|n.t)) find (?:the|that|this) page",
    r"page\b[^.\n]{0,40}no longer (?:available|exists)|(?m:^\W*access denied)",
    r"you do(?: not|n.t) have permission to access|internal server error|bad gateway",
    r"service (?:temporarily )?unavailable|(?:site|page) is [a-z ]{0,20}(?:for|under) maintenance",
    r"enable (?:javascript|cookies)|javascript is (?:disabled|required)|checking your browser",
    r"verify(?:ing)? (?:that )?you are (?:a )?human|cloudflare ray id|domain\b[^\n]{0,40} for sale",
    r"this account has been suspended|error establishing a database connection|welcome to nginx",
    r"(?:找不到|無法(?:找到|顯示)|无法(?:找到|显示)|查無|查无)[^。，\n]{0,10}(?:網頁|頁面|网页|页面)",
    r"(?:網頁|頁面|网页|页面)[^。，\n]{0,6}(?:不存在|未找到|找不到|已被?(?:移除|刪除|删除)|走丟|走丢)",
    r"(?:網站|系統|网站|系统)(?:正在)?(?:維護|维护|建置|建设)中",
    r"(?:伺服器|服务器)(?:內部|内部|發生)?(?:錯誤|错误)",
    r"(?:存取|访问)(?:被|遭)(?:拒絕|拒绝)|拒絕存取|拒绝访问|(?:啟用|启用|開啟|开启) ?javascript",
    r"ページ[^。\n]{0,10}見つかりません|페이지를 찾을 수 없|ไม่พบหน้า|không tìm thấy trang",
    r"página no encontrada|página não encontrada|page (?:introuvable|non trouvée)|pagina non trovata",
    r"seite (?:wurde )?nicht gefunden|pagina niet gevonden|nie znaleziono strony|sayfa bulunamadı",
    r"страница не найдена|сторінку не знайдено|halaman tidak ditemukan|(?:पृष्ठ|पेज) नहीं मिला",
    r"الصفحة غير موجودة|صفحه (?:پیدا|یافت) نشد",
)
_MESSAGE = re2.compile("(?i)" + "|".join(_MESSAGES))
# The number is the same in every language.
_OPENS_WITH_STATUS = re2.compile(
    r"^(?:[^\n]{0,40} [|–—-] |[^\pL\pN]*)(?:404|403|502|503)(?:\s*(?:\n|$|[:：!|–—])| - )"
)
_SENTENCE_END = re.compile(r"[\n。！？]|[.!?]+ ")
_QUOTES = tuple("「『“\"'«")


def drop_error_page(document: Document) -> str | Dropped:
    """Text that is not known to be a web page must be shorter, and the message more of its sentence."""
    text = document.text
    if len(text) > LONGEST_PAGE:
        return text
    is_page = site_of(document) is not None
    longest, least_share = (LONGEST_PAGE, 0.3) if is_page else (LONGEST_OTHER_TEXT, 0.5)
    opening = _SENTENCE_END.split(text.strip(), 3)[:3] if _MESSAGE.search(text) else []
    is_error = any(_is_message(sentence.strip(), least_share) for sentence in opening)
    if (is_error or (is_page and _OPENS_WITH_STATUS.search(text))) and cell_len(text) <= longest:
        return Dropped("error_page")
    return text


def _is_message(sentence: str, least_share: float) -> bool:
    """News of an outage quotes the message, or says much besides."""
    found = _MESSAGE.search(sentence)
    if not found or sentence[: found.start()].endswith(_QUOTES):
        return False
    return found.end() - found.start() >= least_share * len(sentence)
