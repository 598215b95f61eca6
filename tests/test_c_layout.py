"""The C sources show the architecture: what may include and call what, and where state lives."""

import graphlib
import re
from functools import cache
from pathlib import Path

from gradwire import _C

CSRC = Path(__file__).parent.parent / "csrc"

# What each folder of csrc may include, beside itself.
BELOW = {
    "base": set(),
    "kernels": {"base"},
    "record": {"base"},
    "codecs": {"base", "kernels"},
    "link": {"base", "kernels"},
    "cuda": {"base", "kernels", "codecs"},
    "container": {"base", "kernels", "codecs"},
    "message": {"base", "kernels", "codecs", "container", "record"},
}
# Each subsystem of the binding may include all of those, and the subsystems before it.
SUBSYSTEMS = ["python", "torch", "program", "message", "modules", "recorder", "lifter", "remote"]
for folder in [*(f"binding/{name}" for name in SUBSYSTEMS), "binding"]:
    BELOW[folder] = set(BELOW)

COMMENT_OR_LITERAL = re.compile(r"""/\*.*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL)
MACRO = re.compile(r"^#define (\w+)((?:.*\\\n)*.*)", re.MULTILINE)
FUNCTION = re.compile(r"^(\w[^\n;{}(=]*?)\b(\w+)\([^;{}]*\) \{(.*?)^\}", re.MULTILINE | re.DOTALL)
# CPython takes these tables by pointers that are not const.
CPYTHON_TABLE = re.compile(
    r"static (struct )?(Py(Method|Member|GetSet|Module)Def|PyType_\w+) "
    r"|static char \*names\[\]"
)


@cache
def sources():
    return {path.relative_to(CSRC).as_posix(): path.read_text() for path in CSRC.rglob("*.*")}


def code_of(name):
    return COMMENT_OR_LITERAL.sub(" ", sources()[name])


def folder_of(name):
    return name.rpartition("/")[0]


def includes():
    pattern = re.compile(r'#include "(.*/.*)"')
    return [(name, header) for name, text in sources().items() for header in pattern.findall(text)]


def test_includes_point_down():
    assert {folder_of(name) for name in sources()} == set(BELOW)
    upward = [
        (name, header)
        for name, header in includes()
        if folder_of(header) not in {folder_of(name), *BELOW[folder_of(name)]}
    ]
    assert upward == []


def test_only_the_binding_includes_python():
    users = [name for name, text in sources().items() if "Python.h" in text]
    assert users == ["binding/python/state.h"]


def test_a_subsystem_is_included_only_by_the_header_with_its_name():
    crossing = {
        header
        for name, header in includes()
        if header.startswith("binding/") and folder_of(header) != folder_of(name)
    }
    assert crossing == {f"binding/{name}/{name}.h" for name in SUBSYSTEMS}


def names_in(code):
    return set(re.findall(r"\w+", code))


def variables_in(name):
    """The declarations that reserve memory for the life of the process, up to any `=`."""
    code = re.sub(r"^#(?:.*\\\n)*.*", "", code_of(name), flags=re.MULTILINE)
    in_functions = re.findall(r"^ +(static [^=;]*)", code, re.MULTILINE)
    code = FUNCTION.sub("", code)
    while "{" in code:
        code = re.sub(r"\{[^{}]*\}", "@", code)
    statements = [" ".join(each.partition("=")[0].split()) for each in code.split(";")]
    is_no_variable = re.compile(r"$|(typedef|extern) |(enum|struct)( \w+)?( @)?$|.*\)$").match
    return in_functions + [each for each in statements if not is_no_variable(each)]


def uses_between_files():
    """For each C file, those whose functions and variables it uses, through headers too."""
    homes, expansions = {}, {}
    for name in sources():
        code = code_of(name)
        if name.endswith(".h"):
            inline = [(function, body) for _, function, body in FUNCTION.findall(code)]
            for short, body in MACRO.findall(code) + inline:
                expansions.setdefault(short, set()).update(names_in(body))
        elif name.endswith(".c"):
            declared = [start + function for start, function, _ in FUNCTION.findall(code)]
            for each in declared + variables_in(name):
                if found := re.fullmatch(r"(?!static).*\b(gw_\w+)(\[.*)?", each):
                    homes[found[1]] = name
    uses = {}
    for name in (name for name in sources() if name.endswith(".c")):
        used, new = set(), names_in(code_of(name))
        while new:
            used |= new
            new = set().union(*(expansions.get(each, ()) for each in new)) - used
        uses[name] = {homes[each] for each in used if each in homes} - {name}
    return uses


def test_no_files_call_each_other_in_a_circle():
    uses = uses_between_files()
    assert "cuda/driver.c" in uses["cuda/transfer.c"], "a call through a macro must be seen"
    assert "binding/python/state.c" in uses["binding/python/errors.c"], "and so must a variable"
    graphlib.TopologicalSorter(uses).prepare()


def test_the_binding_has_one_mutable_global():
    is_constant = re.compile(r"static const [^*]*(\*const [^*]*)?$").match
    mutable = [
        (name, variable)
        for name in sources()
        if name.startswith("binding/")
        for variable in variables_in(name)
        if not (is_constant(variable) or CPYTHON_TABLE.match(variable))
    ]
    assert mutable == [("binding/python/state.c", "gw_extension_state gw_state")]


def test_all_that_the_extension_exports_has_a_docstring():
    exported = {name: item for name, item in vars(_C).items() if callable(item)}
    for name, owner in list(exported.items()):
        if isinstance(owner, type):
            members = {key: item for key, item in vars(owner).items() if hasattr(item, "__get__")}
            exported |= {f"{name}.{key}": item for key, item in members.items()}
    # A named tuple gets methods such as __reduce__ from CPython.
    own = [name for name in exported if not name.startswith("Value._")]
    assert "Encoder.seal" in own
    assert [name for name in own if not exported[name].__doc__] == []
