"""A Griffe extension that describes each public name as it is at run time.

The source alone does not show a pytree's constructor, which is generated, or a metric's arguments.
"""

import inspect

import griffe

from tests import public_api


class Signatures(griffe.Extension):
    def on_package(self, *, pkg, loader, **_):
        described = [
            (pkg.modules_collection[public_api.home(title, value)], _described(name, value))
            for title, exported in public_api.sections()
            for name, value in exported.items()
        ]
        for module, member in described:
            member.parent = module
            module.members[member.name] = member
            for each in (member, *member.members.values()):
                if each.docstring:
                    each.docstring.parser = loader.docstring_parser
                    each.docstring.parser_options = loader.docstring_options


def _described(name, value):
    call, readable = public_api.declaration(name, value)
    if not inspect.isclass(value):
        return _function(name, call, value)
    cls = griffe.Class(name, docstring=_docstring(value))
    if call != name:
        cls.set_member("__init__", _function("__init__", call, None))
    for declared in readable:
        member = declared.partition("(")[0]
        found = inspect.getattr_static(value, member, None)
        if inspect.isfunction(found):
            cls.set_member(member, _function(member, declared, found))
        elif isinstance(found, property):
            cls.set_member(member, griffe.Attribute(member, docstring=_docstring(found)))
    return cls


def _function(name, call, documented):
    """From a declaration such as `fit(model, X, y, *, key=None)`."""
    source = f"def {name}({call.partition('(')[2]}: ..."
    parameters = griffe.visit("declared", None, source)[name].parameters
    return griffe.Function(name, parameters=parameters, docstring=_docstring(documented))


def _docstring(value):
    text = None if value is None else inspect.getdoc(value)
    return text and griffe.Docstring(text)
