"""Language codes as FLORES-200 writes them: `eng_Latn`, `zho_Hant`, and `eng_Latn_GB` for a variety."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

import langcodes
from langcodes.data_dicts import LIKELY_SUBTAGS

from jaxlm.errors import UserError
from jaxlm.unicode import CJK, CJK_WEIGHT, count_scripts, excerpt, script_of, script_table

UNKNOWN_LANGUAGE = "und"
_CODE = re.compile(
    r"(?P<language>[a-z]{2,3})(?:[-_](?P<script>[a-z]{4}))?(?:[-_](?P<region>[a-z]{2}|\d{3}))?"
    r"(?(script)(?:[-_](?:x[-_])?(?P<variant>[a-z0-9]{3,8}))?)",
    re.IGNORECASE | re.ASCII,
)
# Hugging Face's tables have `text_en` and `sentence_tha_Thai`.
_COLUMN_PREFIX = re.compile(r"^(text|sentence|translation)[ _.](?!(id|no)$)", re.IGNORECASE)

# FLORES-200 names the standard member of these macrolanguages, and says Chinese and Tagalog.
_FLORES_LANGUAGE = {
    "ara": "arb", "aym": "ayr", "aze": "azj", "cmn": "zho", "fas": "pes", "fil": "tgl", "kur": "kmr",
    "lav": "lvs", "mlg": "plt", "mon": "khk", "msa": "zsm", "nep": "npi", "nor": "nob", "ori": "ory",
    "orm": "gaz", "pus": "pbt", "que": "quy", "sqi": "als", "swa": "swh", "uzb": "uzn", "yid": "ydd",
}  # fmt: skip
_MACROLANGUAGE = {member: macro for macro, member in _FLORES_LANGUAGE.items() if macro not in ("cmn", "nor")}
_HOME_REGION = {"zho_Hans": "CN", "zho_Hant": "TW"}
_OUR_NAMES = {"taiwan chinese": "zho_Hant", "mainland chinese": "zho_Hans"}

# Each is also some language's code or name, which a header or a file name almost never means.
_EVERYDAY_WORDS = (
    "age all and big bin box bpe cmd csv dat day dev doc end for hyp idx img key label len log lst max mid "
    "mix neg new num old one out pdf pid pos raw ref row seq set sgm sid src srt sum tab tag tar tgt the tmp "
    "tok top trg trn tst tsv two txt uid und uri url val web wiki xml zip"
)
# Hundreds of other words are ISO 639-3 codes too. These are among the codes of major languages.
_MAJOR_WORDS = re.compile("aa|ab|an|ii|or|to|arg|ben|cat|dan|div|est|fin|her|lit|mar|may|nav|pan|run|sun")

# Where the name of one of these does not say which script it is in, the text does.
_SCRIPTS = {
    "zho": "Hans Hant",
    **dict.fromkeys(["nan", "hak", "yue", "wuu", "cdo"], "Hans Hant Latn"),
    **dict.fromkeys(["srp", "bos", "uzn", "azj", "kaz", "tat", "tuk", "crh"], "Cyrl Latn"),
    **dict.fromkeys(["ace", "bjn", "min", "knc", "kmr", "zsm", "hau"], "Arab Latn"),
    **dict.fromkeys(["kas", "snd", "pan"], "Arab Deva Guru"),
    **dict.fromkeys(["taq", "tzm", "shi"], "Latn Tfng Arab"),
    "khk": "Cyrl Mong",
    "mni": "Beng Mtei",
}
_SCRIPT_VARIANTS = {"Aran": "Arab", "Latf": "Latn", "Latg": "Latn", "Cyrs": "Cyrl"}
_LIKELY_MEANT = {"Hant": "zh-TW", "Hans": "zh-CN", "Hani": "zh", "Jpan": "ja", "Hang": "ko"}
_HAN_NAMES = {"Hant": "Traditional Chinese", "Hans": "Simplified Chinese"}
SCRIPT_SAMPLE = 4000
FEWEST_LETTERS = 40
LEAST_OWN_SHARE = 0.02
"""Of a text's letters, in its label's script. It is low because a manual may be mostly code."""


def language_code(text: str) -> str:
    """`en`, `zh-TW`, `zho-CN` or `Thai` as FLORES-200 would write it."""
    code = find_language(text)
    if code is None:
        raise UserError(
            f"{text!r} is not a language that jaxlm knows. Use a code such as en, zh-TW or tha_Thai."
        )
    return code


@lru_cache(maxsize=1 << 14)
def find_language(text: str) -> str | None:
    """The code of the language that the text spells or names, or None."""
    text = _COLUMN_PREFIX.sub("", unicodedata.normalize("NFKC", text[:200]).strip())
    if text.lower() in _EVERYDAY_WORDS.split() or not 1 < len(text) <= 60:
        return None
    # Spreadsheets get headers such as `ZH TW`; for most languages that shape is an English phrase.
    return _from_code(re.sub(r"(?i)^(zh|en|es|fr|pt) ", r"\1-", text)) or _from_name(text)


def language_label(name: str, *samples: str) -> str:
    """The language's code, or the name itself for a variety of the user's own.

    `Chinese`, `sr` and `nan-TW` leave the script open, and the first of the `samples` that shows it decides.
    """
    code = find_language(name)
    if code is None:
        return unicodedata.normalize("NFC", name.strip())[:80]
    for sample in filter(None, samples) if leaves_script_open(name) else ():
        script = script_of(sample)
        if script in scripts_of(code) or (not scripts_of(code) and script not in ("", "Hani")):
            return f"{code[:3]}_{script}{code[8:]}"
    return code


def scripts_of(code: str) -> Collection[str]:
    """The scripts that a language is commonly written in: none, if CLDR knows nothing of it."""
    if code[:3] in _SCRIPTS:
        return _SCRIPTS[code[:3]].split()
    tag = langcodes.Language.get(_MACROLANGUAGE.get(code[:3], code[:3])).language or ""
    if len(tag) == 2 or tag in LIKELY_SUBTAGS:
        return [code[4:8]]
    return []


@lru_cache(maxsize=1 << 14)
def leaves_script_open(name: str) -> bool:
    """Whether a label names a language that has several scripts, and none of them."""
    code, name = find_language(name), _COLUMN_PREFIX.sub("", name.strip())
    if code is None or len(scripts_of(code)) == 1 or name.lower() in _OUR_NAMES or "(" in name:
        return False
    if match := _from_code(name) and _CODE.fullmatch(name):
        # Only for Chinese does a region imply a script.
        return not match["script"] and not (match["region"] and code[:3] == "zho")
    found = _look_up("language", name)
    return found is not None and not (found.script or found.territory)


def contradicting_script(code: str, text: str) -> str | None:
    """The text's script, if the code names another. Short text and a user's own names contradict nothing."""
    match = _CODE.fullmatch(code)
    if not match or find_language(code) != code:
        return None
    stated, names = _SCRIPT_VARIANTS.get(match["script"], match["script"]), script_table()[0]
    if stated not in names:
        return None
    letters = count_scripts([excerpt(text, SCRIPT_SAMPLE)])[0]
    letters[1 : 1 + len(CJK)] *= CJK_WEIGHT
    own = sum(letters[names.index(script)] for script in (CJK if stated in CJK else [stated]))
    if letters.sum() < FEWEST_LETTERS:
        return None
    if own < LEAST_OWN_SHARE * letters.sum():
        return script_of(text)
    found = script_of(text) if stated in CJK else None
    if found is None or found not in CJK[1:]:
        return None
    # Japanese and Korean may be written in Han characters alone, and Chinese may quote either.
    if stated in ("Jpan", "Hang") and found in ("Hans", "Hant") and own < 10 * FEWEST_LETTERS:
        return None
    against, in_favour = letters[names.index(found)], letters[names.index(stated)]
    return found if against > 4 * (in_favour + CJK_WEIGHT) else None


def require_script(label: str, text: str, place: object) -> None:
    """Refuse a label that the text's script contradicts, as `tw` is Twi and not Taiwan."""
    code = language_label(label, text)
    if script := contradicting_script(code, text):
        meant = _LIKELY_MEANT.get(script, f"{code[:3]}-{script}")
        raise UserError(
            f"{place} is labelled {label}, which means {language_name(code)} in {_script_name(code[4:8])} "
            f"script, but its script is {_script_name(script)}. Correct the label, for example to {meant}."
        )


def _script_name(script: str) -> str:
    return _HAN_NAMES.get(script) or langcodes.Language.make(script=script).script_name()


def find_among(wanted: str, available: Collection[str]) -> str | None:
    """The label for a language: itself, a regional variety, or any script if `wanted` names none."""
    label = language_label(wanted)
    if label in available:
        return label
    stems = [label, label[:3]] if leaves_script_open(wanted) else [label] if find_language(wanted) else []
    near = (each for stem in stems for each in available if each.startswith(f"{stem}_"))
    respelt = (each for each in available if folded(each) == folded(label))
    return next(near, None) or next(respelt, None)


def is_kept(language: str, wanted: Collection[str]) -> bool:
    """Whether a language is one that a user asks for: `zh` takes both scripts, and `en` takes `en-GB`."""
    return any(find_among(name, [language]) for name in wanted)


def folded(name: str) -> str:
    """A name without the case and the separators in which people differ."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name).casefold())


def is_plainly_language(name: str) -> bool:
    """Whether a name is unmistakably a language. `ans` and `cat` are codes too, but seldom meant so."""
    bare = re.fullmatch(r"([a-z]{2,3})([-_ ][a-z]{2})?", name.strip().lower())
    return find_language(name) is not None and (bare is None or is_major(bare[1]))


def is_code(name: str) -> bool:
    """Whether a language is given as `zh-TW` is, and not spelt out."""
    return _from_code(name) is not None


def is_major(code: str) -> bool:
    """Whether the language also has a two-letter code, and this one is not an everyday word."""
    if _MAJOR_WORDS.fullmatch(code) or not langcodes.tag_is_valid(code):
        return False
    return len(langcodes.Language.get(code).prefer_macrolanguage().language or "") == 2


@lru_cache(maxsize=1 << 14)
def language_name(code: str) -> str:
    """The English name, with script and region where they tell rows apart. Other labels stay as they are."""
    match = _CODE.fullmatch(code)
    if not match or _from_code(code) != code:
        return code
    language = langcodes.Language.get(_MACROLANGUAGE.get(match["language"], match["language"]))
    details = []
    name = "Dari" if match["language"] == "prs" else language.language_name()
    if match["language"] == "zho" or match["script"] != _usual_script(language):
        details.append(langcodes.Language.make(script=match["script"]).script_name())
    if match["region"]:
        details.append(langcodes.Language.make(territory=match["region"]).territory_name())
    if match["variant"]:
        details.append(match["variant"].capitalize())
    return f"{name} ({', '.join(details)})" if details else name


def _from_code(text: str) -> str | None:
    match = _CODE.fullmatch(text)
    if not match:
        return None
    region = (match["region"] or "").upper().replace("UK", "GB")
    tag = "-".join(filter(None, [match["language"], match["script"], region]))
    if not langcodes.tag_is_valid(tag):
        return None
    language = langcodes.Language.get(tag)
    if not language.language:
        return None
    # langcodes would fold some three-letter codes into others, such as Dari into Persian.
    given = match["language"].lower()
    alpha3 = given if given in ("prs", "twi") else language.to_alpha3()
    code = f"{_FLORES_LANGUAGE.get(alpha3, alpha3)}_{_usual_script(language)}"
    if region == _HOME_REGION.get(code):
        region = ""
    return "_".join(filter(None, [code, region, (match["variant"] or "").lower()]))


def _usual_script(language: langcodes.Language) -> str:
    if not language.script and language.language in ("acm", "acq", "ajp", "azb", "mey"):  # unknown to CLDR
        return "Arab"
    if (
        not language.script
        and language.territory in ("TW", "HK", "MO")
        and language.maximize().script == "Hans"
    ):
        return "Hant"
    return str(language.maximize().script).replace("Kore", "Hang")


def _from_name(text: str) -> str | None:
    if code := _OUR_NAMES.get(text.lower()):
        return code
    if match := re.fullmatch(r"(.+?)\s*\((.+)\)", text):
        name, detail = match.groups()
        base = find_language(name)
        if base is None:
            return None
        code = _from_code(detail)
        if code and code[:3] == base[:3]:
            return code
        for kind in ("script", "territory"):
            if found := _look_up(kind, detail):
                return _from_code(f"{base[:3]}-{getattr(found, kind)}")
        return _from_code(f"{base[:3]}-{detail}")
    found = _look_up("language", text)
    return _from_code(found.to_tag()) if found else None


def _look_up(kind: str, name: str) -> langcodes.Language | None:
    """The language, script or territory of this name. langcodes alone also matches English words."""
    try:
        found = langcodes.Language.find_name(kind, name)
    except LookupError:
        return None
    if not name.isascii() and " " not in name:
        return found
    names = [found.display_name(), found.autonym()] if kind == "language" else [found.describe()[kind]]
    if kind == "territory":
        names.append(names[0].removesuffix(" SAR China"))
    return found if _words(name) in map(_words, names) else None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\s(),_-]+", name.casefold()))
