"""Rewrites what macros cannot turn from Metal into C++ for OpenCL. Every line keeps its number."""

import re

STRING = r"""(?:"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')"""
COMMENT_OR_STRING = re.compile(rf"//(?:\\\n|[^\n])*|/\*.*?\*/|(?P<string>{STRING})", re.DOTALL)
BRANCH_MARK = re.compile(rf"({STRING}|^[ \t]*#[ \t]*(?:if|elif|error)\b.*|::|[?:])", re.MULTILINE)
GAP = r"(?:\s|\\\n)"
PARENTHESES = r"\((?:[^()]|\([^()]*\))*\)"
TYPE = rf"(?:[\w:#]|{GAP}|<[^;{{}}]*?>)+?"

ATTRIBUTE_RUN = re.compile(
    rf"(?P<instantiation>\btemplate{GAP}*)?(?:\[\[(?:[^][;]|\[[^][]*\])*\]\]{GAP}*)+"
)
ATTRIBUTE = re.compile(rf"(?P<name>[\w:]+)\s*(?P<arguments>\((?:[^()]|{PARENTHESES})*\))?")
DECLARATOR = re.compile(r"(?P<name>[\w#]+)(?P<extents>(?:\s*\[[^];]*\])*)")
THREADGROUP_VARIABLES = re.compile(
    rf"(?P<type>\b(?:typedef\s+)?threadgroup\b{TYPE}(?<=[\s>]))"
    rf"(?P<declarators>(?:[\w#]+(?:\s*\[[^];]*\])*{GAP}*(?:,{GAP}*|(?=;)))+);"
)
THREADGROUP_MEMBER = re.compile(r"(\)\s*(?:const\s+)?)threadgroup(\s+const)?(?=\s*[{;:])")
THREAD_MEMBER = re.compile(
    rf"(?P<head>\b(?P<name>operator\(\)|\w+){PARENTHESES}\s*(?:const\s+)?)thread\b"
)
THREAD_REFERENCE = re.compile(
    r"(?P<function>\b\w+\s*\(\s*)?\b(?:thread +const|const +thread) +"
    r"(?P<type>[\w: ]+(?:<[^;{}()&]*>)?) *&(?=\s*\w+\s*[,)]|\s*,)"
)
WRITTEN_SPACE = re.compile(r"\b(thread|constant)\b(?!\s*(?:const\s*)?(?:[{;:]|->))")
BFLOAT_LITERAL = re.compile(r"(?<![\w.])((?:\d+\.\d*|\.\d+|\d+(?=e))(?:e[-+]?\d+)?)bf\b", re.I)
SWIZZLE = re.compile(r"(?:\.|->)\s*([xyzw]{2,4}|[rgba]{2,4})\b")

POSITIONS = {
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
    "threadgroup_position_in_grid",
    "threads_per_grid",
    "threads_per_threadgroup",
    "threadgroups_per_grid",
    "dispatch_threads_per_threadgroup",
    "grid_origin",
    "grid_size",
}
INDICES = {
    "thread_index_in_threadgroup",
    "thread_index_in_simdgroup",
    "thread_index_in_quadgroup",
    "simdgroup_index_in_threadgroup",
    "quadgroup_index_in_threadgroup",
    "simdgroups_per_threadgroup",
    "quadgroups_per_threadgroup",
    "dispatch_simdgroups_per_threadgroup",
    "threads_per_simdgroup",
    "thread_execution_width",
}
OF_KERNELS = {"kernel", "host_name", "max_total_threads_per_threadgroup"}
OF_PARAMETERS = {"buffer", "threadgroup", "function_constant", *POSITIONS, *INDICES}

SCALARS = ["bool", "half", "bfloat", "float"]
SCALARS += [sign + name for sign in ("", "u") for name in ("char", "short", "int", "long")]
RESERVED = ["vertex", "fragment", "quad", "complex"]
RESERVED += [f"{scalar}{width}" for scalar in SCALARS for width in (8, 16)]

# Free names in Metal, to which OpenCL gives a meaning.
OPENCL_NAMES = ["global", "local", "generic", "pipe", "read_only", "write_only", "read_write"]
OPENCL_NAMES += ["vec_step", "atomic_int", "atomic_uint", "atomic_float", "atomic_ulong"]


def translated(text: str) -> str:
    """The shader, with Metal's attributes as annotations that rules.py can read."""
    text = COMMENT_OR_STRING.sub(lambda m: m["string"] or " " + "\\\n" * m[0].count("\n"), text)
    text = _branches(text)
    text = _temporaries(text)
    text = BFLOAT_LITERAL.sub(r"bfloat(\1f)", text)
    text = THREADGROUP_VARIABLES.sub(_threadgroup_variables, text)
    # OpenCL has no keyword left to qualify a member function with.
    text = THREADGROUP_MEMBER.sub(r'\1\2 __attribute__((annotate("in threadgroup")))', text)
    # Clang's types do not tell a space that was written from one that it deduced.
    text = _outside_strings(WRITTEN_SPACE, r'\1 __attribute__((annotate("in \1")))', text)
    return ATTRIBUTE_RUN.sub(_attributes, text)


def macros(text: str) -> dict[str, str]:
    """The definitions that this shader is parsed with."""
    defined = {name: f"__MSL_RESERVED({name})" for name in RESERVED}
    defined |= {name: f"__msl_name_{name}" for name in OPENCL_NAMES}
    defined |= {f"__MSL_SWIZZLES_{width}": "" for width in (2, 3, 4)}
    for swizzle in sorted(set(SWIZZLE.findall(text))):
        width = max(2, *("xyzwrgba".index(letter) % 4 + 1 for letter in swizzle))
        defined[f"__MSL_SWIZZLES_{width}"] += f"__MSL_SWIZZLE({swizzle})"
    return defined


def _branches(text: str) -> str:
    """See `branch` in include/language.h."""
    pieces = BRANCH_MARK.split(text)
    questions = []
    for i, piece in enumerate(pieces):
        if piece == "?":
            questions.append(i)
        elif piece == ":" and questions:
            start = questions.pop()
            # A 0 must stay as it is to be a null pointer.
            if "".join(pieces[start + 1 : i]).strip() != "0":
                pieces[start], pieces[i] = "? (__msl::branch(), ", ") :"
    return "".join(pieces)


def _temporaries(text: str) -> str:
    """Clang puts a temporary in no space, so `thread` would refuse it. rules.py judges instead."""
    structs = set(re.findall(r"\b(?:struct|class)\s+(\w+)", text))

    def member(match: re.Match) -> str:
        return match["head"] if match["name"] in {"operator()", *structs} else match[0]

    def by_value(match: re.Match) -> str:
        function = match["function"] or ""
        if function.strip("( \n") == re.split(r"[ <]", match["type"])[0]:
            return match[0]  # a copy constructor
        mark = '__attribute__((annotate("thread reference")))'
        return f"{function}{mark} const {match['type']} "

    return THREAD_REFERENCE.sub(by_value, THREAD_MEMBER.sub(member, text))


def _outside_strings(pattern: re.Pattern, replacement: str, text: str) -> str:
    pieces = re.split(f"({STRING})", text)
    pieces[::2] = [pattern.sub(replacement, piece) for piece in pieces[::2]]
    return "".join(pieces)


def _threadgroup_variables(match: re.Match) -> str:
    """As references, since OpenCL allows such variables in no template."""
    if match["type"].startswith("typedef"):
        return match[0]
    reference = r"(&\g<name>)\g<extents> = *(decltype(&\g<name>))0"
    declarators = DECLARATOR.sub(reference, match["declarators"])
    return f'__attribute__((annotate("threadgroup variable"))) {match["type"]}{declarators};'


def _attributes(run: re.Match) -> str:
    instantiation = run["instantiation"] or ""
    found = list(ATTRIBUTE.finditer(run[0], len(instantiation)))
    names = [attribute["name"] for attribute in found]
    line_breaks = "".join(re.findall(r"\\?\n", run[0][len(instantiation) :]))
    if names == ["function_constant"] and run.string.startswith(";", run.end()):
        return f"= {{}} {line_breaks}"
    # Clang checks where a [[...]] stands, but allows none on an explicit instantiation.
    if instantiation or "host_name" in names:
        listed = ", ".join(_annotation(attribute, "annotate") for attribute in found)
        return f"{instantiation} __attribute__(({listed})) {line_breaks}"
    listed = ", ".join(_annotation(attribute, "clang::annotate") for attribute in found)
    return f"[[{listed}]] {line_breaks}"


def _annotation(attribute: re.Match, annotate: str) -> str:
    name, arguments = attribute["name"], re.sub(r"\\?\n", " ", attribute["arguments"] or "")
    if name not in OF_KERNELS | OF_PARAMETERS:
        return name + arguments
    if not arguments:
        return f'{annotate}("{name}")'
    checked = f"__msl::buffer_index<{arguments}>()" if name == "buffer" else arguments
    return f'{annotate}("{name}=" __MSL_EXPANDED{arguments}, {checked})'
