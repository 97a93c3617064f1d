"""Looking into a record's fields. A ValueError says what is wrong with the record."""

from typing import Any

from jaxlm.unicode import well_formed

Fields = dict[str, Any]
MISSING = object()


def look_up(fields: Fields, name: str) -> Any:
    """A field's value, or `MISSING`. A name such as `answers.0.text` reaches into lists and objects."""
    if name in fields:
        return fields[name]
    value: Any = fields
    try:
        for key in name.split("."):
            value = value[int(key)] if isinstance(value, list) else value[key]
    except (LookupError, TypeError, ValueError):
        return MISSING
    return value


def require(fields: Fields, name: str) -> Any:
    value = look_up(fields, name)
    if value is MISSING:
        raise ValueError(
            f"no field {name!r} among {list(fields)[:12]!r:.300}. "
            "Name yours with text_field, or with prompt_field and response_field"
        )
    return value


def text_in(fields: Fields, name: str) -> str:
    text = require(fields, name)
    if not isinstance(text, str):
        raise ValueError(
            f"the field {name!r} holds {text!r:.40}, which is not text. Mend or remove the record"
        )
    return well_formed(text)


def first_filled(fields: Fields, *names: str) -> str | None:
    """The first of the names that holds something. Tables have nulls and blanks where JSON has no field."""
    return next((name for name in names if fields.get(name) not in (None, "", [], {})), None)


def well_formed_json(value: Any) -> Any:
    """A JSON value with lone surrogates replaced in all its strings."""
    if isinstance(value, dict):
        return {well_formed_json(key): well_formed_json(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(well_formed_json, value))
    return well_formed(value) if isinstance(value, str) else value
