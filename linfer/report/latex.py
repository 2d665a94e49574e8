"""Escaping of arbitrary text for LaTeX, so that it compiles under pdfLaTeX with no package."""

from __future__ import annotations

import unicodedata

_TEXT_COMMANDS = {
    "^": "asciicircum",
    "\\": "backslash",
    "<": "less",
    ">": "greater",
    "|": "bar",
    "`": "asciigrave",
}
_GREEK = (
    "αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta ιiota κkappa λlambda μmu νnu ξxi πpi ρrho ςvarsigma "
    "σsigma τtau υupsilon φvarphi χchi ψpsi ωomega ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΥUpsilon ΦPhi ΨPsi "
    "ΩOmega"
)
_OPERATORS = "~sim ≤le ≥ge ≠ne ≈approx ∞infty √surd ∈in ∑sum ∂partial →rightarrow ←leftarrow ∆Delta ′prime"
_REPLACEMENTS = {
    **{char: "\\" + char for char in "&%$#_{}"},
    **{char: rf"\text{name}{{}}" for char, name in _TEXT_COMMANDS.items()},
    **{entry[0]: rf"$\{entry[1:]}$" for entry in f"{_GREEK} {_OPERATORS}".split()},
    **dict(zip("οΑΒΕΖΗΙΚΜΝΟΡΤΧ", "oABEZHIKMNOPTX", strict=True)),
    **{char: rf"\textsuperscript{{{digit}}}" for digit, char in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    **{char: rf"\textsubscript{{{digit}}}" for digit, char in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{"[": "{[}", "]": "{]}", "*": "{*}", '"': "{''}", "−": "$-$"},
}
# LaTeX's default font encoding has these characters, and Latin letters with these accents.
_NATIVE = frozenset("¡¢£¤¥§©ª®°±µ¶·º¼½¾¿×÷ßÆæØøŁłŒœı–—‘’“”†‡•…‰€™")
_ACCENT_COMMANDS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def escape_latex(text: str) -> str:
    """Return LaTeX source that typesets one line of ``text`` literally."""
    return "".join(map(_escape_character, unicodedata.normalize("NFC", text)))


def _escape_character(char: str) -> str:
    if char in _REPLACEMENTS or char.isascii() or char in _NATIVE:
        return _REPLACEMENTS.get(char, char)
    if char.isspace():
        return " "
    base, *accents = list(unicodedata.normalize("NFD", char))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _ACCENT_COMMANDS:
        return rf"\{_ACCENT_COMMANDS[accents[0]]}{{{base}}}"
    # XeLaTeX and LuaLaTeX define \Umathcode and read any character. pdfLaTeX gets its base letter or its code point.
    substitute = base if base.isascii() and base.isalpha() else f"{{[}}U+{ord(char):04X}{{]}}"
    return rf"{{\ifdefined\Umathcode {char}\else {substitute}\fi}}"
