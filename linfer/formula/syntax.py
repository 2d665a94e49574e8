"""Parsing of formula text into terms. linfer's syntax extensions are rewritten before patsy parses the text."""

from __future__ import annotations

import ast
import keyword
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from tokenize import TokenError
from typing import NamedTuple

import patsy

from ..errors import LinferError
from .expansion import expand_terms

SMOOTH_FUNCTIONS = ("s", "te", "ti")
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
MAX_EXPRESSION_DEPTH = 250  # of a syntax tree; compiling a deeper one can exceed Python's recursion limit
_TOKEN = re.compile(rf"{_STRING}|`[^`]*`|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[^\W\d]\w*(?:\.\w+)*|\*\*|\s+|.", re.S)
_ESCAPED = re.compile(r"_q_([0-9a-f]*)_")
_BAR = "\0"  # stands for a | outside Python code
_OPEN_INSTRUMENTS, _CLOSE_INSTRUMENTS = "\1", "\2"  # stand for the brackets of [d ~ z]
_ENDOGENOUS_PLACEHOLDER = "_q_endogenous"
_RANDOM_PLACEHOLDER = "_q_random"
_OPERATOR_WORDS = {"and", "or", "not", "if", "else", "True", "False", "None"}

Terms = tuple[tuple[str, ...], ...]  # the source of each factor of each term


class RandomTerm(NamedTuple):
    """A term such as ``(1 + x | a:b)``: its ``effects``, in the form of `ParsedFormula.terms`, and its ``groups``.

    ``is_smooth`` marks one that was written ``s(g, bs="re")``.
    """

    name: str
    effects: tuple[tuple[str, ...], ...]
    groups: tuple[str, ...]
    is_correlated: bool = True
    is_smooth: bool = False


class ParsedFormula(NamedTuple):
    """A formula's components as Python source, with column names escaped by `escape_name`."""

    responses: tuple[str, ...]
    is_paired: bool  # whether the responses are the arguments of cbind()
    terms: tuple[tuple[str, ...], ...]  # as written; the intercept is ()
    offsets: tuple[str, ...]
    removed: tuple[str, ...]  # bare names that were subtracted and are in no term
    random_terms: tuple[RandomTerm, ...] = ()
    absorbed_terms: tuple[RandomTerm, ...] = ()  # their first effect is the intercept
    endogenous_terms: tuple[tuple[str, ...], ...] = ()  # these are among ``terms`` too
    instrument_terms: tuple[tuple[str, ...], ...] = ()

    @property
    def grouped_terms(self) -> tuple[RandomTerm, ...]:
        return self.random_terms + self.absorbed_terms

    @property
    def codes(self) -> list[str]:
        """The source of every factor."""
        terms = [
            *self.terms,
            *self.instrument_terms,
            *(codes for term in self.grouped_terms for codes in (*term.effects, term.groups)),
        ]
        return [*self.responses, *(code for term in terms for code in term), *self.offsets]


def escape_name(name: str) -> str:
    """Return a Python identifier for any column name."""
    is_valid_identifier = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return name if is_valid_identifier else f"_q_{name.encode().hex()}_"


def unescape_name(identifier: str) -> str:
    """Invert `escape_name`."""
    match = _ESCAPED.fullmatch(identifier) if identifier.startswith("_q_") else None
    return bytes.fromhex(match[1]).decode() if match else identifier


def format_code(code: str) -> str:
    """Format source for display: a bare column by its name, and other escaped names in backticks if needed."""
    if code.isidentifier():
        return unescape_name(code)

    def format_name(match: re.Match[str]) -> str:
        name = unescape_name(match[0])
        return name if name.replace(".", "_").isidentifier() else f"`{name}`"

    return _ESCAPED.sub(format_name, code)


def parse_python(code: str) -> ast.expr:
    """Return the syntax tree of a factor, in which ``^`` is exponentiation."""
    source = "".join("**" if token == "^" else token for token in _TOKEN.findall(code))
    try:
        tree: ast.expr | None = ast.parse(source.strip(), mode="eval").body
    except SyntaxError as error:
        raise LinferError(
            f"{format_code(code)!r} is not a valid expression ({error.msg}). "
            "Join terms with +, and put a name with spaces or symbols in `backticks`."
        ) from None
    except RecursionError:
        tree = None
    if tree is None or (len(source) > MAX_EXPRESSION_DEPTH and _measure_depth(tree) > MAX_EXPRESSION_DEPTH):
        raise LinferError(
            f"The term that starts with {format_code(code)[:40]!r} is nested too deeply: the limit is "
            f"{MAX_EXPRESSION_DEPTH} operations. Compute it as a column."
        )
    return tree


def _measure_depth(tree: ast.AST) -> int:
    depth, nodes = 0, [tree]
    while nodes:
        depth, nodes = depth + 1, [child for node in nodes for child in ast.iter_child_nodes(node)]
    return depth


def parse_formula(formula: str, columns: Collection[str], reserved: Collection[str] = ()) -> ParsedFormula:
    """Parse ``formula`` for data with these ``columns``. The expansion of ``.`` excludes the ``reserved`` names."""
    if not isinstance(formula, str):
        raise LinferError(
            f"The formula must be text such as 'y ~ x', not {type(formula).__name__}. "
            "For arrays use the upper-case models, such as OLS(y, X)."
        )
    text, has_dot = _normalise_formula(
        formula, frozenset(name for name in _find_names_to_escape(formula) if name in columns)
    )
    if has_dot:
        parsed = _parse_normalised(text, formula)
        excluded_names = {
            *reserved,
            *_list_names(text.split("~")[0]),
            *_list_names(" ".join([*parsed.offsets, *(code for term in parsed.grouped_terms for code in term.groups)])),
            *_list_names(" ".join(code for term in parsed.endogenous_terms + parsed.instrument_terms for code in term)),
        }
        dot_columns = [escape_name(name) for name in columns if name not in excluded_names]
        if not dot_columns:
            raise LinferError(f"The dot in {formula!r} stands for the data's other columns, and there are none.")
        text = text.replace("_q_dot", f"({' + '.join(dot_columns)})")
    return _parse_normalised(text, formula)


def _list_names(code: str) -> list[str]:
    return [unescape_name(token.split(".")[0]) for token in _TOKEN.findall(code)]


@lru_cache(maxsize=256)
def _find_names_to_escape(formula: str) -> tuple[str, ...]:
    """Return the tokens that need escaping if they are columns: keywords, and names with dots."""
    words = [token for token in _TOKEN.findall(formula) if token[0].isalpha()]
    return tuple(word for word in words if "." in word or (keyword.iskeyword(word) and word not in _OPERATOR_WORDS))


@lru_cache(maxsize=256)
def _normalise_formula(formula: str, names_to_escape: frozenset[str]) -> tuple[str, bool]:
    """Return the formula in patsy's syntax, with the placeholder ``_q_dot`` for ``.``, and whether it has one."""
    tokens = list(_rewrite_tokens(formula, names_to_escape))
    return "".join(tokens), "_q_dot" in tokens


def _rewrite_tokens(formula: str, names_to_escape: frozenset[str]) -> Iterator[str]:
    """Yield the tokens of ``formula`` with names escaped and top-level operators translated."""
    bracket_stack: list[bool] = []  # for each open bracket, whether it encloses Python code
    previous, has_closed_call, is_right_side = "", False, False
    for token in _TOKEN.findall(formula):
        if token.isspace():
            yield " "
            continue
        is_in_code, is_after_value = (
            any(bracket_stack),
            previous[-1:].isalnum() or previous[-1:] in ("_", ")", "]", _CLOSE_INSTRUMENTS),
        )
        if token[0] == "`" and len(token) > 1:
            token = escape_name(token[1:-1])
        elif token in names_to_escape:
            token = escape_name(token)
        elif not token.isascii() and token[0].isalpha():
            first, dot, rest = token.partition(".")
            token = escape_name(first) + dot + rest
        elif token == "[" and is_right_side and not (is_in_code or is_after_value):
            bracket_stack.append(False)
            token = _OPEN_INSTRUMENTS
        elif token in "([{":
            bracket_stack.append(token != "(" or is_after_value)
        elif token in ")]}":
            has_closed_call = bracket_stack.pop() if bracket_stack else False
            token = _CLOSE_INSTRUMENTS if token == "]" and not has_closed_call else token
        elif not is_in_code:
            is_right_side |= token == "~"
            token = (
                _rewrite_top_level_token(token, formula, previous, is_after_value, has_closed_call)
                if is_right_side
                else token
            )
        previous = token
        yield token


def _rewrite_top_level_token(
    token: str, formula: str, previous: str, is_after_value: bool, has_closed_call: bool
) -> str:
    """Translate a right-side token outside Python code: ``.`` to its placeholder and ``^`` to ``**``. Mark ``|``."""
    if token == "." and not is_after_value:
        return "_q_dot"
    if token in ("^", "**"):
        if previous != "_q_dot" and (previous != ")" or has_closed_call):
            raise LinferError(
                f"In {formula!r}, {token} outside a call crosses terms and would leave a single term unchanged. "
                f"For a power write I(x{token}2) or poly(x, 2); for the combinations of two factors, a:b."
            )
        return "**"
    return _BAR if token == "|" else token


@lru_cache(maxsize=256)
def _parse_normalised(text: str, formula: str) -> ParsedFormula:
    """Parse the normalised ``text``. The original ``formula`` is for error messages."""
    left, tilde, right = text.partition("~")
    if not tilde or not left.strip():
        raise LinferError(f"The formula {formula!r} has no response. Write it as 'y ~ x'.")
    right, endogenous_terms, instrument_terms = _extract_instruments(right, formula)
    right, bracketed_terms = _extract_random_terms(right, formula)
    right, bar, absorbed_text = right.partition(_BAR)
    absorbed_terms = _parse_absorbed_terms(absorbed_text, formula) if bar else ()
    terms, offsets, random_terms = list[tuple[str, ...]](), [], []
    for codes in _expand_terms(right, formula):
        if _ENDOGENOUS_PLACEHOLDER in codes:
            if len(codes) > 1:
                raise LinferError(
                    f"{formula!r} puts brackets in an interaction. Write it inside them, as in [d + d:x ~ z + z:x]."
                )
            terms += endogenous_terms
            continue
        if placeholders := [code for code in codes if code in bracketed_terms]:
            if len(codes) > 1:
                raise LinferError(
                    f"{formula!r} puts a random term in an interaction. Add it with +, and write a slope as (x | g)."
                )
            random_terms += _parse_random_term(bracketed_terms[placeholders[0]], formula)
            continue
        called_names = [get_called_name(code) for code in codes]
        if len(codes) > 1 and (special_calls := {"offset", *SMOOTH_FUNCTIONS}.intersection(called_names)):
            remedy = "Add it as a separate term." if "offset" in special_calls else "Write s(x, by=g) or te(x, z)."
            raise LinferError(
                f"{format_code(':'.join(codes))!r} puts {min(special_calls)}() in an interaction. {remedy}"
            )
        if called_names == ["offset"]:
            offsets.append(codes[0])
        else:
            terms.append(codes)
    if re.search(r"-\s*offset\(", right) and not offsets:
        raise LinferError(f"{formula!r} subtracts an offset, which would only remove it. Write + offset(-x).")
    used_codes = {code for term in terms for code in term}
    removed = tuple(
        unescape_name(name) for name in re.findall(r"-\s*([^\W\d]\w*)\s*(?=$|[-+])", right) if name not in used_codes
    )
    _check_instruments(terms, endogenous_terms, instrument_terms, formula)
    return ParsedFormula(
        *_parse_responses(left, formula),
        tuple(terms),
        tuple(offsets),
        removed,
        tuple(random_terms),
        absorbed_terms,
        endogenous_terms,
        instrument_terms,
    )


def _expand_terms(text: str, formula: str) -> list[tuple[str, ...]]:
    try:
        terms = expand_terms(text)
    except (patsy.PatsyError, SyntaxError, AssertionError, TokenError) as error:
        reason = format_code(str(getattr(error, "message", error)))
        raise LinferError(f"The formula {formula!r} does not parse: {reason}.") from None
    return [tuple(part for code in codes for part in _split_indicator_call(code)) for codes in terms]


def _split_indicator_call(code: str) -> list[str]:
    """Return ``i(a, b, ref=r)`` as the factors ``i(a, ref=r)`` and ``b``, and any other code unchanged."""
    if not code.startswith("i(") or not isinstance(call := parse_python(code), ast.Call) or len(call.args) != 2:
        return [code]
    multiplier = call.args.pop()
    is_arithmetic = not isinstance(multiplier, ast.Name | ast.Call)
    return [ast.unparse(call), f"I({ast.unparse(multiplier)})" if is_arithmetic else ast.unparse(multiplier)]


def _extract_instruments(right: str, formula: str) -> tuple[str, Terms, Terms]:
    """Replace ``[d ~ z]`` by a placeholder. Also return the endogenous terms and the instruments."""
    if _OPEN_INSTRUMENTS not in right:
        if "~" in right.rpartition(_BAR)[2] and _BAR in right:
            raise LinferError(f"{formula!r} has a ~ after the bar. Write instruments as y ~ x + [d ~ z] | g.")
        return right, (), ()
    before, _, remainder = right.partition(_OPEN_INSTRUMENTS)
    content, closing, after = remainder.partition(_CLOSE_INSTRUMENTS)
    sides = content.split("~")
    if (
        not closing
        or _OPEN_INSTRUMENTS in remainder
        or _BAR in content
        or len(sides) != 2
        or not all(map(str.strip, sides))
    ):
        raise LinferError(f"{formula!r} must have one pair of brackets, of the form [d1 + d2 ~ z1 + z2].")
    endogenous, instruments = (tuple(codes for codes in _expand_terms(side, formula) if codes) for side in sides)
    if not endogenous or not instruments:
        raise LinferError(f"The brackets of {formula!r} need a regressor and an instrument, as in [d ~ z].")
    for code in (code for codes in endogenous + instruments for code in codes):
        if code == "_q_dot" or get_called_name(code) in (*SMOOTH_FUNCTIONS, "offset"):
            raise LinferError(f"The brackets of {formula!r} must list columns or fixed bases, such as bs(z, 3).")
    return f"{before} {_ENDOGENOUS_PLACEHOLDER} {after}", endogenous, instruments


def _check_instruments(terms: list[tuple[str, ...]], endogenous: Terms, instruments: Terms, formula: str) -> None:
    """Raise if a term has two of the roles exogenous, endogenous and instrument."""
    exogenous = list(terms)
    for codes in endogenous:
        if codes not in exogenous:
            raise LinferError(f"The brackets of {formula!r} must be added with +, before any bar.")
        exogenous.remove(codes)
    for codes in endogenous:
        for role, others in (("an instrument", instruments), ("a term outside the brackets", exogenous)):
            if conflicts := [other for other in others if set(codes) <= set(other)]:
                raise LinferError(
                    f"{format_code(':'.join(codes))!r} is endogenous, so {format_code(':'.join(conflicts[0]))!r} "
                    f"cannot be {role}. Write every term that contains it before the ~ in the brackets."
                )
    if repeated := [codes for codes in instruments if any(set(codes) == set(other) for other in exogenous)]:
        raise LinferError(
            f"{format_code(':'.join(repeated[0]))!r} is both a regressor and an instrument. The regressors outside "
            "the brackets already instrument themselves, so list only the others inside."
        )


def _parse_absorbed_terms(text: str, formula: str) -> tuple[RandomTerm, ...]:
    """Parse the terms after the bar. ``g[t]`` is an intercept and a slope in ``t`` for each level of ``g``."""
    is_malformed = _BAR in text or _RANDOM_PLACEHOLDER in text or _ENDOGENOUS_PLACEHOLDER in text or not text.strip()
    slopes_by_groups: dict[frozenset[str], tuple[tuple[str, ...], dict[str, None]]] = {}
    for codes in [] if is_malformed else filter(None, _expand_terms(text, formula)):
        groups, slopes = [], list[ast.expr]()
        for code in codes:
            if code == "_q_dot" or get_called_name(code) in (*SMOOTH_FUNCTIONS, "offset"):
                raise LinferError(
                    f"{formula!r} has {format_code(code.replace('_q_dot', '.'))} after the bar. "
                    "Only factors can be absorbed."
                )
            if isinstance(node := parse_python(code), ast.Subscript):
                slopes += node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
                code = ast.unparse(node.value)
            groups.append(code)
        slopes_by_groups.setdefault(frozenset(groups), (tuple(groups), {}))[1].update(
            dict.fromkeys(map(ast.unparse, slopes))
        )
    if not slopes_by_groups:
        raise LinferError(
            f"{formula!r} must have one bar, followed by the factors to absorb, as in y ~ x + [d ~ z] | firm + year. "
            "For a random intercept write (1 | g)."
        )
    return tuple(
        RandomTerm(format_code(":".join(groups)), ((), *((code,) for code in slopes)), groups, False)
        for groups, slopes in slopes_by_groups.values()
    )


def _extract_random_terms(right: str, formula: str) -> tuple[str, dict[str, str]]:
    """Replace each pair of parentheses around a bar by a placeholder. Also return their contents by placeholder."""
    if _BAR not in right:
        return right, {}
    open_texts, contents = [""], dict[str, str]()
    for token in _TOKEN.findall(right):
        if token == "(":
            open_texts.append("")
        elif token == ")" and len(open_texts) > 1:
            content, placeholder = open_texts.pop(), f"{_RANDOM_PLACEHOLDER}{len(contents)}"
            if _BAR in content:
                contents[placeholder] = content
                if open_texts[-1].rstrip().endswith("-"):
                    raise LinferError(f"{formula!r} subtracts a random term. Add it with +, or leave it out.")
            open_texts[-1] += f" {placeholder} " if _BAR in content else f"({content})"
        else:
            open_texts[-1] += token
    return "(".join(open_texts), contents


def _parse_random_term(content: str, formula: str) -> list[RandomTerm]:
    """Parse ``effects | groups`` or ``effects || groups``. ``a/b`` gives terms for ``a`` and ``a:b``."""
    bar = "||" if 2 * _BAR in content else "|"
    effects_text, _, groups_text = (part.strip() for part in content.partition(len(bar) * _BAR))
    if not effects_text or not groups_text or _BAR in effects_text + groups_text or _RANDOM_PLACEHOLDER in content:
        raise LinferError(f"A random term of {formula!r} does not have the form (effects | groups), as in (1 + x | g).")
    effects = tuple(_expand_terms(effects_text, formula))
    groupings = [codes for codes in _expand_terms(groups_text, formula) if codes]
    if not effects or not groupings:
        raise LinferError(
            f"A random term of {formula!r} has no effect or no group. Write it as (1 | g) or (0 + x | g)."
        )
    for code in (code for codes in (*effects, *groupings) for code in codes):
        if code == "_q_dot" or get_called_name(code) in (*SMOOTH_FUNCTIONS, "offset"):
            name = "the dot" if code == "_q_dot" else format_code(code)
            raise LinferError(
                f"A random term of {formula!r} contains {name}. Use columns, or a basis such as bs(x, 3)."
            )
    effects_name = " ".join(format_code(effects_text).split())
    return [
        RandomTerm(f"({effects_name} {bar} {':'.join(map(format_code, groups))})", effects, groups, bar == "|")
        for groups in groupings
    ]


@lru_cache(maxsize=4096)
def get_called_name(code: str) -> str | None:
    """Return the function name if ``code`` is a single call of a bare name, else None."""
    tree = parse_python(code)
    return tree.func.id if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name) else None


def _parse_responses(left: str, formula: str) -> tuple[tuple[str, ...], bool]:
    """Return the source of each response, and whether they are the arguments of ``cbind()``."""

    def list_summands(node: ast.expr) -> list[ast.expr]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            return list_summands(node.left) + list_summands(node.right)
        return [node]

    tree = parse_python(left)
    is_paired = isinstance(tree, ast.Call) and get_called_name(left) == "cbind"
    response_nodes = tree.args if isinstance(tree, ast.Call) and is_paired else list_summands(tree)
    if not response_nodes or (
        not is_paired and any(isinstance(node, ast.BinOp | ast.UnaryOp | ast.Constant) for node in response_nodes)
    ):
        left_text = formula.partition("~")[0].strip()
        raise LinferError(
            f"The left side {left_text!r} could be arithmetic or a list of responses. "
            f"For arithmetic write I({left_text})."
        )
    return tuple(ast.unparse(node) for node in response_nodes), is_paired
