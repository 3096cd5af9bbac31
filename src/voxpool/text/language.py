"""Languages as callers name them."""

import regex

from voxpool.errors import InvalidRequestError

AUTO = "auto"  # Detect the language, even if the server has a default.

# VoxCPM2's languages: the code, then the English name and the three-letter codes, which some clients send instead.
_IN_LATIN = """da danish dan; nl dutch nld dut; en english eng; fi finnish fin; fr french fra fre; de german deu ger;
    id indonesian ind; it italian ita; ms malay msa; no norwegian nor; pl polish pol; pt portuguese por; es spanish spa;
    sw swahili swa; sv swedish swe; tl tagalog tgl; tr turkish tur; vi vietnamese vie"""
_IN_OTHER_LETTERS = """ar arabic ara; my burmese mya; zh chinese mandarin zho chi cmn; el greek ell; he hebrew heb iw;
    hi hindi hin; ja japanese jpn; km khmer khm; ko korean kor; lo lao; ru russian rus; th thai tha"""
LATIN_CODES = [entry.split()[0] for entry in _IN_LATIN.split(";")]
_CODES = {name: entry.split()[0] for entry in f"{_IN_LATIN};{_IN_OTHER_LETTERS}".split(";") for name in entry.split()}

_ISO_639_1 = frozenset(
    """aa ab ae af ak am an ar as av ay az ba be bg bi bm bn bo br bs ca ce ch co cr cs cu cv cy da de dv dz ee el en eo
    es et eu fa ff fi fj fo fr fy ga gd gl gn gu gv ha he hi ho hr ht hu hy hz ia id ie ig ii ik io is it iu ja jv ka kg
    ki kj kk kl km kn ko kr ks ku kv kw ky la lb lg li ln lo lt lu lv mg mh mi mk ml mn mr ms mt my na nb nd ne ng nl nn
    no nr nv ny oc oj om or os pa pi pl ps pt qu rm rn ro ru rw sa sc sd se sg si sk sl sm sn so sq sr ss st su sv sw ta
    te tg th ti tk tl tn to tr ts tt tw ty ug uk ur uz ve vi vo wa wo xh yi yo za zh zu""".split()
)
# People give a country's code for its language's. A few of these are the codes of languages that no model speaks.
_COUNTRIES = dict(
    pair.split(":")
    for pair in """cn:zh chn:zh chs:zh cht:zh ch:zh tw:zh-TW hk:zh-HK jp:ja jap:ja kr:ko gr:el dk:da se:sv vn:vi cz:cs
    ua:uk il:he kh:km mm:my ph:tl mx:es-MX sp:es us:en-US usa:en-US gb:en-GB au:en-AU""".split()
)
_CODE = regex.compile(r"[a-z]{2,3}(?:-[a-z0-9]{1,8}){0,6}")


def language_code(name: str) -> str | None:
    """Return the BCP 47 code, in small letters, for an English name or for what has a code's form. Else None."""
    name = name[:80].strip().lower().replace("_", "-")
    language, dash, variant = name.partition("-")
    code = _CODES.get(language, language) + dash + variant
    return code if _CODE.fullmatch(code) else None


def checked_language(language: object) -> str | None:
    """Return a caller's language as a code or as `AUTO`, or None if it is empty. Refuse what is no language."""
    if language is None or language == "":
        return None
    if isinstance(language, str) and language.lower() == AUTO:
        return AUTO
    code = language_code(language) if isinstance(language, str) else None
    primary = (code or "").partition("-")[0]
    if primary in _COUNTRIES:
        raise InvalidRequestError(f"language must name a language, not a country: use {_COUNTRIES[primary]!r}.")
    if code is None or (len(primary) == 2 and primary not in _ISO_639_1):
        raise InvalidRequestError(f"language must be a code such as 'de' or 'zh-CN', or 'auto', not {language!r:.40}.")
    return code
