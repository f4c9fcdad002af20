"""What programs and scripts may rely on. A line of public_names.txt may be added or gain options, and never goes."""

import argparse
import importlib
import inspect
from pathlib import Path

import tensord
import tensord_drivers
from tensord_daemon.cli import COMMANDS


def call_form(function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return inspect.Signature(bare)


def python_names(package):
    for name in package.__all__:
        value, path = getattr(package, name), f"{package.__name__}.{name}"
        if inspect.isfunction(value):
            yield f"{path}{call_form(value)}"
        elif not inspect.isclass(value):
            yield path
        elif issubclass(value, Exception):
            yield f"{path} {value.code}"
        else:
            ours = [base for base in value.__mro__ if base.__module__.startswith("tensord")]
            members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
            for member in sorted(member for member in members if not member.startswith("_")):
                function = getattr(value, member, None)
                yield f"{path}.{member}{call_form(function) if inspect.isroutine(function) else ''}"


def flags(parser):
    words = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from flags(subparser)
        elif action.dest != "help" and action.help != argparse.SUPPRESS:
            words += action.option_strings or [action.dest.upper()]
    yield " ".join([parser.prog, *words])


def commands():
    for name in COMMANDS:
        parser = argparse.ArgumentParser(f"tensord {name}")
        importlib.import_module(f"tensord_daemon.cli.{name}").add_arguments(parser)
        yield from flags(parser)


def test_the_public_names_and_flags_are_those_that_were_promised():
    promised = (Path(__file__).parent / "public_names.txt").read_text().splitlines()
    assert [*python_names(tensord), *python_names(tensord_drivers), *commands()] == promised
