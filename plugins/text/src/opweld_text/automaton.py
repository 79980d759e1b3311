"""Compiles a pattern to a lazy DFA, which C++ runs without a call of RE2 from Python for each token.

Only the pattern's structure is parsed here. RE2 has validated it, and decides which characters each atom matches.
"""

import functools
import re
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from opweld_text.character_runs import Matcher

if TYPE_CHECKING:
    from opweld_text._tokens import Scanner

MAX_GROUP_DEPTH = 50
MAX_NFA_STATES = 50_000
MAX_DFA_STATES = 4096
NO_TRANSITION = -1
# The kinds of character that assertions distinguish, in the order of scanner.cpp's start states.
KINDS = EDGE, NEWLINE, WORD, OTHER = range(4)
ACCEPTING_STATE = 0

_COUNT = r"(?:0|[1-9]\d{0,7})"
_LEXEME = re.compile(
    rf"""(?P<flags>\(\?(?P<enabled>[imsU]*)-?(?P<disabled>[imsU]*)[:)]) | (?P<group>\((?:\?P?<[^>]*>)?)
    | (?P<repeat>(?:[*+?]|\{{(?P<min>{_COUNT})(?P<comma>,(?P<max>{_COUNT})?)?\}})\??)
    | (?P<assertion>[$^]|\\[bBAz])
    | \[\^?+\]?+(?:\[:\^?[a-z]+:\]|\\.|[^\]])*\] | \\[pPx]\{{[^}}]*\}} | \\[pP]. | \\x.. | \\[0-7]{{1,3}} | \\. | .""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_REPEAT_BOUNDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class _UnsupportedPatternError(Exception):
    pass


class _Atom(NamedTuple):
    """Matches one character."""

    pattern: str


class _Assertion(NamedTuple):
    """Matches no character. `kinds` has the allowed pairs of kinds of the previous and the next character."""

    kinds: frozenset[tuple[int, int]]


class _Repeat(NamedTuple):
    item: _Expression
    min_count: int
    max_count: int | None


class _Alternation(NamedTuple):
    branches: list[list[_Expression]]


type _Expression = _Atom | _Assertion | _Repeat | _Alternation


def _parse_assertion(text: str, is_multiline: bool) -> _Assertion:
    edges = (EDGE, NEWLINE) if is_multiline and text in "^$" else (EDGE,)

    def is_satisfied(previous: int, following: int) -> bool:
        if text in (r"\b", r"\B"):
            return ((previous == WORD) != (following == WORD)) == (text == r"\b")
        return (previous if text in ("^", r"\A") else following) in edges

    return _Assertion(frozenset((a, b) for a in KINDS for b in KINDS if is_satisfied(a, b)))


def _parse_group(lexemes: Iterator[re.Match[str]], flags: set[str], depth: int = 0) -> _Alternation:
    """Consumes `lexemes` up to the group's closing parenthesis."""
    if depth > MAX_GROUP_DEPTH:
        raise _UnsupportedPatternError
    branches: list[list[_Expression]] = [[]]
    for lexeme in lexemes:
        text, items = lexeme[0], branches[-1]
        if text == ")":
            break
        if text in (r"\Q", r"\C") or "-[:" in text:
            raise _UnsupportedPatternError
        if text == "|":
            branches.append([])
        elif lexeme["flags"] or lexeme["group"]:
            inner_flags = (flags | set(lexeme["enabled"] or "")) - set(lexeme["disabled"] or "")
            if text.endswith(")"):
                flags = inner_flags
            else:
                items.append(_parse_group(lexemes, inner_flags, depth + 1))
        elif lexeme["repeat"]:
            max_count = lexeme["max"] if lexeme["comma"] else lexeme["min"]
            bounds = _REPEAT_BOUNDS.get(text[0]) or (int(lexeme["min"]), int(max_count) if max_count else None)
            items.append(_Repeat(items.pop(), *bounds))
        elif lexeme["assertion"]:
            items.append(_parse_assertion(text, "m" in flags))
        else:
            atom_flags = "".join(sorted(flags & {"i", "s"}))
            items.append(_Atom(f"(?{atom_flags}:{text})" if atom_flags else text))
    return _Alternation(branches)


def _classify_character(character: str) -> int:
    if character.isascii() and (character.isalnum() or character == "_"):
        return WORD
    return {"": EDGE, "\n": NEWLINE}.get(character, OTHER)


class _Automaton:
    """A Thompson NFA, and those states of its subset construction that texts have reached."""

    def __init__(self, expression: _Expression, matcher: Matcher) -> None:
        self._matcher = matcher
        self._nfa: list[tuple[_Atom | _Assertion | None, list[int]]] = [(None, [])]  # a condition and the successors
        start = frozenset([self._compile_expression(expression, ACCEPTING_STATE)])
        # A DFA state is a set of NFA states and the kind of the previous character. State 0 matches nothing.
        self._states = [(frozenset[int](), OTHER), *((start, kind) for kind in KINDS)]
        self._state_indices = {state: index for index, state in enumerate(self._states)}
        self._closures: dict[tuple[int, int], tuple[bool, dict[str, list[int]]]] = {}
        self._lock = threading.Lock()

    def compute_transition(self, state: int, character: str) -> int:
        """Returns 2 * the next state, plus 1 if a match ends before `character`, which is empty at the text's end."""
        kind = _classify_character(character)
        if (state, kind) not in self._closures:
            self._closures[state, kind] = self._compute_closure(*self._states[state], kind)
        is_accepting, successors = self._closures[state, kind]
        targets = frozenset(
            target
            for atom in successors
            if character and self._match_atom(atom, character)
            for target in successors[atom]
        )
        next_state = targets, kind if targets else OTHER
        with self._lock:
            if next_state not in self._state_indices:
                if len(self._states) == MAX_DFA_STATES:
                    return NO_TRANSITION
                self._state_indices[next_state] = len(self._states)
                self._states.append(next_state)
            return 2 * self._state_indices[next_state] + is_accepting

    def _match_atom(self, atom: str, character: str) -> bool:
        return atom == character if len(atom) == 1 and atom != "." else self._matcher(atom, character)

    def _compute_closure(
        self, states: frozenset[int], previous: int, following: int
    ) -> tuple[bool, dict[str, list[int]]]:
        """Follows the empty transitions. Returns whether they reach a match, and the successors of each atom."""
        pending, seen, successors = list(states), set(states), dict[str, list[int]]()
        while pending:
            condition, targets = self._nfa[pending.pop()]
            if isinstance(condition, _Atom):
                successors.setdefault(condition.pattern, []).extend(targets)
            elif condition is None or (previous, following) in condition.kinds:
                pending += set(targets) - seen
                seen.update(targets)
        return ACCEPTING_STATE in seen, successors

    def _add_state(self, condition: _Atom | _Assertion | None, successors: list[int]) -> int:
        if len(self._nfa) == MAX_NFA_STATES:
            raise _UnsupportedPatternError
        self._nfa.append((condition, successors))
        return len(self._nfa) - 1

    def _compile_expression(self, expression: _Expression, successor: int) -> int:
        """Returns the state that matches `expression`, and then continues at `successor`."""
        if isinstance(expression, _Atom | _Assertion):
            return self._add_state(expression, [successor])
        if isinstance(expression, _Alternation):
            return self._add_state(None, [self._compile_sequence(items, successor) for items in expression.branches])
        item, min_count, max_count = expression
        state = successor
        if max_count is None:
            state = self._add_state(None, targets := [successor])
            targets.append(self._compile_expression(item, state))
        for _ in range(min_count, max_count or 0):
            state = self._add_state(None, [self._compile_expression(item, state), successor])
        return self._compile_sequence([item] * min_count, state)

    def _compile_sequence(self, items: list[_Expression], successor: int) -> int:
        return functools.reduce(lambda state, item: self._compile_expression(item, state), reversed(items), successor)


def make_scanner(pattern: str, matcher: Matcher) -> Scanner | None:
    """Returns None for a pattern that only RE2 can run."""
    from opweld_text._tokens import Scanner  # noqa: PLC0415 (few models need it)

    try:
        return Scanner(_Automaton(_parse_group(_LEXEME.finditer(pattern), set()), matcher).compute_transition)
    except _UnsupportedPatternError:
        return None
