"""A piece of Metal that a user wrote, and where in their file it is."""

import ast
import contextlib
import inspect
import linecache
import re
from dataclasses import dataclass, replace

COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
# Such a literal is a float in Metal, but a double in C++.
BARE_FLOAT = re.compile(r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?![\w.])")


@dataclass(frozen=True)
class Code:
    text: str
    file: str
    line: int

    @classmethod
    def given(cls, what: str, text: object) -> "Code":
        """`what` is its name in errors, and stands for the file if it is no literal in one."""
        if not isinstance(text, str):
            raise TypeError(f"{what} must be a string of Metal, but is {text!r}")
        plain = COMMENT.sub(lambda found: " " + "\n" * found[0].count("\n"), text)
        code = cls(BARE_FLOAT.sub(r"\1f", plain), *(_place_of(text) or (f"<{what}>", 1)))
        code.refuse(r"[^\t\n\r -~]", "must be ASCII outside its comments", what)
        code.refuse(r"#\s*include", "cannot include a file", what)
        for opening, closing in ("()", "{}"):
            depth = 0
            for found in re.finditer(f"[{opening}{closing}]", code.text):
                if (depth := depth + (1 if found[0] == opening else -1)) < 0:
                    break
            if depth:
                lacking = closing if depth > 0 else opening
                raise ValueError(f"{what} lacks a {lacking!r} ({code.file}:{code.line})")
        return code

    @classmethod
    def expression(cls, what: str, text: object) -> "Code":
        code = cls.given(what, text)
        code.refuse(r"""[;{}#\\"']|\A\s*\Z""", "must be one expression", what)
        return replace(code, text=_with_conversions(code.text))

    @classmethod
    def statements(cls, what: str, text: object) -> "Code":
        """`EACH_SLOT` starts with a pragma, so a compiler blames our header for a `;` it lacks."""
        code = cls.given(what, text)
        if "#" in code.text:  # the user's own macros may stand for anything
            return code
        for loop in re.finditer(r"\bEACH_SLOT\b", code.text):
            before = code.text[: loop.start()].rstrip()
            if not _may_precede_a_statement(before):
                line, last = code.line + before.count("\n"), before.splitlines()[-1].strip()
                raise ValueError(f"{what} lacks a ';' after {last!r} ({code.file}:{line})")
        return code

    def refuse(self, pattern: str, rule: str, what: str) -> None:
        if found := re.search(pattern, self.text):
            line = self.line + self.text.count("\n", 0, found.start())
            raise ValueError(f"{what} {rule}, but has {found[0]!r} ({self.file}:{line})")

    @property
    def words(self) -> set[str]:
        return set(re.findall(r"\w+", self.text))

    def placed(self, before: str = "", after: str = "") -> str:
        """The text, as a compiler is to see it: at the user's own file and line."""
        file = re.sub(r'[^ -~]|["\\?]', "_", self.file)
        return f'#line {self.line} "{file}"\n{before}{self.text}{after}\n#line 1 "<generated>"\n'


def _may_precede_a_statement(text: str) -> bool:
    if not text.endswith(")"):
        return bool(re.search(r"(\A|[;{}:]|\belse|\bdo)\Z", text))
    start = len(text) - 1
    while text.count("(", start) < text.count(")", start):
        start -= 1
    return bool(re.search(r"\b(if|constexpr|for|while|EACH\w*)\s*\Z", text[:start]))


def _with_conversions(text: str) -> str:
    """`float(x)`, and a comparison or `!(...)` used as a number, as calls of user.h's `_float`."""
    text = re.sub(r"\bfloat(?=\s*\()", "_float", text)
    starts: list[int] = []
    insertions: list[tuple[int, str]] = []
    outline = ""  # the text so far, with what is inside closed brackets blanked
    for i, letter in enumerate(text):
        outline += letter
        if letter == "(":
            starts.append(i)
        elif letter == ")":
            start = starts.pop()
            inside, before, after = outline[start:], text[:start].rstrip(), text[i + 1 :].lstrip()
            negated = before.endswith("!")
            before = before.rstrip("! \t\r\n")
            is_truth = negated or (re.search(r"[<>!]|==", inside) and "?" not in inside)
            in_a_sum = before.endswith(tuple("+-*/")) or after.startswith(tuple("+-*/"))
            if is_truth and in_a_sum and not re.search(r"\w$", before):
                around = [(len(before), "_float("), (i + 1, ")")]
                insertions += around if negated else [(start, "_float")]
            outline = outline[:start].ljust(i + 1)
    for at, added in sorted(insertions, reverse=True):
        text = text[:at] + added + text[at:]
    return text


def _place_of(text: str) -> tuple[str, int] | None:
    """The file and line at which this string begins, if the calling file has it as a literal."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    if frame is None:
        return None
    file, call = frame.f_code.co_filename, frame.f_lineno
    linecache.checkcache(file)
    literals = []
    with contextlib.suppress(SyntaxError):  # a notebook's cell need not be Python
        tree = ast.parse("".join(linecache.getlines(file, frame.f_globals)))
        literals = [n for n in ast.walk(tree) if isinstance(n, ast.Constant) and n.value == text]
    if not literals:
        return None
    literal = min(literals, key=lambda node: abs(node.lineno - call))
    # Counted from the end, since a backslash after the opening quotes hides a line.
    return file, max(literal.lineno, (literal.end_lineno or 0) - text.count("\n"))
