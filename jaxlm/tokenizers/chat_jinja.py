"""Jinja's sandbox, with the settings and names that templates written for transformers expect."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from jaxlm.errors import UserError
from jaxlm.tokenizers.hugging_face import ROLES

_FAILURES = (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError, RecursionError)
_SUPPLIED = {"messages", "tools", "add_generation_prompt", "strftime_now", "raise_exception", *ROLES}


def render(source: str, values: Mapping[str, Any]) -> str:
    try:
        return _compile(source).render(values)
    except _FAILURES as error:
        raise _failed(error) from error


def require_syntax(source: str) -> None:
    _variables(source)


def reads_variable(source: str, name: str) -> bool:
    return name in _variables(source)


def require_variables(source: str, variables: Mapping[str, Any]) -> None:
    """Refuse a variable that the template never reads, which would silently change nothing."""
    unread = [name for name in variables if not reads_variable(source, name)]
    if unread:
        raise UserError(
            f"The chat template has no variable {unread[0]!r:.40}. Leave it out, or use a template that has."
        )


def with_defaults(source: str, variables: Mapping[str, Any]) -> str:
    """The template, with these values for the variables that its caller leaves unset."""
    require_variables(source, variables)
    line = "{{% if {0} is not defined %}}{{% set {0} = {1} %}}{{% endif %}}\n"
    lines = [line.format(name, json.dumps(value, ensure_ascii=False)) for name, value in variables.items()]
    return "".join(lines) + source


def given_default(source: str, name: str) -> str | None:
    """The JSON that `with_defaults` last gave a variable."""
    found = re.search(
        rf"^{{% if {name} is not defined %}}{{% set {name} = (.*) %}}{{% endif %}}$", source, re.M
    )
    return found[1] if found else None


def _failed(error: Exception) -> UserError:
    cause = " ".join(str(error).split()).rstrip(".!")
    return UserError(f"The chat template failed: {cause:.300}. Check the messages and the template.")


class _GenerationTag(jinja2.ext.Extension):
    """Accepts and ignores transformers' `{% generation %}` tag."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_SANDBOX.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
_SANDBOX.globals["raise_exception"] = _raise_exception
_compile = lru_cache(maxsize=4)(_SANDBOX.from_string)


@lru_cache(maxsize=4)
def _variables(source: str) -> set[str]:
    try:
        return {node.name for node in _SANDBOX.parse(source).find_all(jinja2.nodes.Name)} - _SUPPLIED
    except _FAILURES as error:
        raise _failed(error) from error
