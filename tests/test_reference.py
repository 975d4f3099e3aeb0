"""Every public function and class is documented whole, and its choices are typed.

Each rule is one test, which lists everything that breaks it.
"""

import ast
import doctest
import inspect
import pkgutil
import re
from functools import cache
from pathlib import Path
from typing import get_args, get_type_hints

import griffe
import pytest

import instrlens as il

MODULES = [il, il.datasets, il.tasks, il.judges, il.theory]
# Arguments whose default is text, though they take any text or any name of a span.
FREE_TEXT = {
    *("span", "name", "instruction", "context", "kind", "reply", "response", "origin"),
    *("model", "embedder", "split", "api_key_env"),
}
# Choices that have no default, or the default None.
CHOICES = {"align", "scoring", "direction", "wording"}
# Classes that users meet only as fields of a result. The rules here don't apply to them.
PARTS = {"Curve", "OnsetCell", "ComparisonCell", "SitesCell"}


def exported():
    return {getattr(module, name) for module in MODULES for name in module.__all__}


def listed():
    """What docs/api.md lists. That includes the classes of results, which are not on `il`."""
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    return {pkgutil.resolve_name(name) for name in re.findall(r"^::: (\S+)$", page, re.M)}


def is_ours(one):
    return one.__module__.startswith("instrlens")


def our_bases(kind):
    return [base for base in kind.__mro__ if is_ours(base)]


def methods(classes):
    """Each public method once, where it is first documented."""
    found = set()
    for owner in {base for kind in classes for base in our_bases(kind)}:
        for name, member in vars(owner).items():
            function = getattr(member, "__func__", member)
            if inspect.isfunction(function) and not name.startswith("_"):
                found.add(function)
    return found


FUNCTIONS = set(filter(inspect.isfunction, exported()))
CLASSES = {one for one in exported() | listed() if inspect.isclass(one) and one.__name__ not in PARTS}
METHODS = methods(CLASSES)
RESULTS = {kind for kind in CLASSES if hasattr(kind, "format_version")}
# Users get these from functions, and don't construct them.
RETURNED = (CLASSES - exported()) | RESULTS
RETURNED |= {il.Encoded, il.Generation, il.AttentionSite, il.Interrupted, il.theory.Training}
WIDGETS = {kind for kind in CLASSES if kind.__name__ == "Explorer"}


def assert_none(offenders):
    """Fail with a line for each offender. `offenders` maps a function or class to its fault, if it has one."""
    lines = [f"{one.__module__}.{one.__qualname__}: {fault}" for one, fault in offenders.items() if fault]
    if lines:
        pytest.fail("\n".join(sorted(lines)), pytrace=False)


@cache
def sections(one):
    """The names under each heading of a docstring. A method that overrides another may share its docstring.

    Names lose their stars, so the argument `**options` may be documented as `**options` or as `options`.
    """
    found = {}
    for section in griffe.Docstring(inspect.getdoc(one) or "").parse("google", warnings=False):
        entries = section.value if isinstance(section.value, list) else []
        found[section.kind.value] = {getattr(entry, "name", "").lstrip("*") for entry in entries}
    return found


def lacks(one, section):
    return None if section in sections(one) else f"its docstring has no {section} section"


def parameters(one):
    if inspect.isclass(one) and not any("__init__" in vars(base) for base in our_bases(one)):
        return {}
    every = inspect.signature(one.__init__ if inspect.isclass(one) else one).parameters
    return {name: it for name, it in every.items() if name not in ("self", "cls") and name[0] != "_"}


def examples(one):
    return [example.source for example in doctest.DocTestParser().get_examples(one.__doc__ or "")]


def test_a_function_says_what_it_does():
    assert_none({one: lacks(one, "text") for one in FUNCTIONS | METHODS})


def test_a_function_documents_its_arguments_and_no_others():
    def mismatched(one):
        return sorted(set(parameters(one)) ^ sections(one).get("parameters", set()))

    assert_none({one: mismatched(one) for one in FUNCTIONS | METHODS})


def test_a_function_documents_what_it_returns():
    def returns(one):
        return inspect.signature(one).return_annotation not in (None, "None")

    # A method that takes nothing says what it gives in its one line.
    functions = FUNCTIONS | set(filter(parameters, METHODS))
    assert_none({one: lacks(one, "returns") for one in functions if returns(one)})


def test_a_function_that_checks_its_input_says_what_it_raises():
    def checks(one):
        return re.search(r"\braise |\bcheck_\w+\(|\brunning\(|\badapter_of\(", inspect.getsource(one))

    assert_none({one: lacks(one, "raises") for one in FUNCTIONS | METHODS if checks(one)})


def test_a_class_documents_its_arguments():
    def undocumented(kind):
        names = set(parameters(kind))
        for found in map(sections, our_bases(kind)):
            names -= found.get("parameters", set()) | found.get("attributes", set())
        return sorted(names)

    assert_none({kind: undocumented(kind) for kind in CLASSES - WIDGETS})


def test_a_class_that_checks_its_input_says_what_it_raises():
    def checks(kind):
        makers = [vars(kind).get(name) for name in ("__post_init__", "__init__")]
        written = [maker for maker in makers if maker and maker.__code__.co_filename[0] != "<"]
        return re.search(r"\braise |check_\w+\(", "".join(map(inspect.getsource, written)))

    assert_none({kind: lacks(kind, "raises") for kind in CLASSES - RETURNED if checks(kind)})


def test_there_is_an_example():
    assert_none({one: "it has no example" for one in FUNCTIONS | CLASSES if not examples(one)})


def test_examples_stand_under_their_heading():
    """Under any other heading, the manual shows them as quotations."""
    assert_none({one: lacks(one, "examples") for one in FUNCTIONS | CLASSES if examples(one)})


def test_the_calls_in_examples_fit_their_signatures():
    def misfits(one):
        try:
            tree = ast.parse("".join(examples(one)))
        except SyntaxError as error:
            yield str(error)
            return
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and re.fullmatch(r"il(\.\w+)+", name := ast.unparse(node.func)):
                keywords = {key.arg: 0 for key in node.keywords if key.arg}
                try:
                    called = eval(name)
                    if not any(isinstance(part, ast.Starred) for part in node.args):
                        inspect.signature(called).bind(*node.args, **keywords)
                except (AttributeError, TypeError) as error:
                    yield f"{name}: {error}"

    assert_none({one: list(misfits(one)) for one in FUNCTIONS | CLASSES})


def test_choices_are_literal():
    def untyped_choices(one):
        for name, parameter in parameters(one).items():
            if name in CHOICES or (isinstance(parameter.default, str) and name not in FREE_TEXT):
                hint = parameter.annotation
                words = re.findall(r"\w+", hint) if isinstance(hint, str) else []
                aliases = [vars(inspect.getmodule(one)).get(word) for word in words]
                if "Literal[" not in repr([hint, aliases]):
                    yield name

    assert_none({one: list(untyped_choices(one)) for one in FUNCTIONS | METHODS | (CLASSES - RETURNED)})


def literals(hint):
    """Every string that a type names, at any depth."""
    return {hint} if isinstance(hint, str) else {name for part in get_args(hint) for name in literals(part)}


def test_the_tasks_in_types_are_those_that_are_accepted():
    assert literals(get_type_hints(il.tasks.get)["name"]) == set(il.tasks.NAMES)


def test_the_methods_in_types_are_those_that_are_accepted(tmp_path):
    """A study refuses an unknown method before it loads a model, and lists those that it accepts."""
    with pytest.raises(il.InputError, match="must be one of") as refused:
        il.run_study([tmp_path], tasks=["privacy"], compare={"methods": ["?"]}, out=tmp_path / "out")
    accepted = set(re.findall(r"'(\w+)'", str(refused.value)))
    assert literals(inspect.signature(il.compare).parameters["methods"].annotation) == accepted
