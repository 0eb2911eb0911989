"""Every public name has a docstring that lists its parameters. The reference is built from these."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import mklpack as mp
from mklpack._base.report import Report, Row

MODULES = "mklpack", "mklpack.convert", "mklpack.onnx", "mklpack.torch", "mklpack.torch.ssm"
PACKAGE = Path(mp.get_include(), "mklpack")


def public_objects():
    """Each function and class by its name, with the methods and properties that mklpack gives the classes."""
    found = {"Report": Report, "Row": Row}
    for module in map(import_module, MODULES):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for path, cls in [item for item in found.items() if inspect.isclass(item[1])]:
        for base in reversed(cls.__mro__):
            for name, member in vars(base).items():
                is_public = name == "__call__" or not name.startswith("_")
                is_code = inspect.isroutine(member) or isinstance(member, property)
                if base.__module__.startswith("mklpack") and is_public and is_code:
                    found[f"{path}.{name}"] = member
    return found


def listed(docstring):
    """The names in the Parameters section, and in Attributes, where a named tuple has its fields."""
    sections = re.findall(r"^(?:Parameters|Attributes)\n-+\n(.*?)(?=^\w+\n-+$|\Z)", docstring, re.M | re.S)
    entries = re.findall(r"^([\w*][^:\n]*)", "".join(sections), re.M)
    return set(re.findall(r"\w+", " ".join(entries)))


def parameters(thing):
    is_plain_tuple = inspect.isclass(thing) and thing.__new__ is tuple.__new__
    if not callable(thing) or is_plain_tuple:
        return set()
    return set(inspect.signature(thing).parameters) - {"self"}


def test_every_public_name_lists_its_parameters():
    objects = public_objects()
    assert {"mklpack.GRU.edit", "mklpack.Stream.step", "mklpack.torch.Mamba.step"} <= objects.keys()
    assert not [name for name, thing in objects.items() if not thing.__doc__]
    missing = {name: parameters(thing) - listed(inspect.getdoc(thing)) for name, thing in objects.items()}
    assert not {name: names for name, names in missing.items() if names}


def test_a_mention_in_the_text_does_not_list_a_parameter():
    docstring = "Uses c.\n\nParameters\n----------\na, *b : int\n    Not d.\n\nReturns\n-------\ne : int"
    assert listed(docstring) == {"a", "b"}


@pytest.mark.parametrize("name", ["empty_cache", "batch", "step", "run", "reset", "select"])
def test_the_stub_has_the_docstring_of_a_compiled_function(name):
    """Editors and the reference read the stub, and `help` reads the compiled module."""
    stub = ast.parse((PACKAGE / "_bindings/numpy/engine.pyi").read_text("utf-8"))
    (stream,) = (node for node in stub.body if getattr(node, "name", "") == "StreamBase")
    scope, owner = (stub, mp) if name == "empty_cache" else (stream, mp.Stream)
    (function,) = (node for node in scope.body if getattr(node, "name", "") == name)
    assert inspect.getdoc(getattr(owner, name)).endswith(ast.get_docstring(function))


def test_every_cimport_function_stands_under_a_comment():
    paragraphs = (PACKAGE / "cython_api.pxd").read_text("utf-8").split("\n\n")
    declarations = [text for text in paragraphs if re.search(r"^cdef .*\(", text, re.M)]
    assert declarations
    assert not [text for text in declarations if not text.startswith("# ")]
