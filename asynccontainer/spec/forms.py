"""A form is how one kind of value may be written: its reader, and its JSON Schema.

Each field of a struct names its form with `Annotated`, and `record` collects them. So a new field
is one line in its struct, and reading, checking and the schema follow from it.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import msgspec

from asynccontainer.spec.problems import Invalid, advice, expected, show

Schema = dict[str, Any]
# The path is the directory at which relative paths start; None is the working directory.
Reader = Callable[[Any, Path | None], Any]

MAX_DEPTH = 32


class Form(NamedTuple):
    """How one kind of value may be written: its reader, and its JSON Schema."""

    read: Reader
    schema: Schema

    def then(self, convert: Callable[[Any], Any]) -> "Form":
        """This form, with a further check or conversion of what it read."""
        return Form(lambda value, base: convert(self.read(value, base)), self.schema)


def plain(read: Callable[[Any], Any], **schema: Any) -> Form:
    """The form of a value that holds no path of the host."""
    return Form(lambda value, _base: read(value), schema)


def read_at(step: str | int, form: Form, value: object, base: Path | None) -> Any:
    """Read the value at a key or index, and add that step to the place of any error."""
    try:
        return form.read(value, base)
    except Invalid as problem:
        problem.place = (step, *problem.place)
        raise


def read_text(value: object) -> str:
    """A string that is valid Unicode and has no NUL."""
    if not isinstance(value, str):
        raise expected("a string", value)
    if "\0" in value:
        raise Invalid(f"{show(value)} holds a NUL character; remove it")
    try:
        # The round trip also turns a subclass, such as an enum's member, into a plain string.
        return value.encode().decode()
    except UnicodeEncodeError:
        raise Invalid(f"{show(value)} is not valid Unicode text") from None


def read_key(key: object) -> str:
    """An object's key, which is text and not empty."""
    if not isinstance(key, str) or not key:
        raise expected("each key to be a name", key)
    return read_text(key)


def _read_boolean(value: object) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and (word := value.strip().lower()) in ("true", "false"):
        return word == "true"
    raise expected("true or false", value)


TEXT = plain(read_text, type="string")
BOOLEAN = plain(_read_boolean, enum=[True, False, "true", "false"])


def choice(*words: str) -> Form:
    """One of `words`, in any letter case."""
    spelled = {word.lower(): word for word in words}

    def read(value: object) -> str:
        word = read_text(value).strip().lower()
        if word not in spelled:
            raise Invalid(f"unknown value {show(value)}; {advice(word, words)}")
        return spelled[word]

    return plain(read, enum=list(words))


def list_of(form: Form) -> Form:
    """The form of a list, which is read as a tuple."""

    def read(value: object, base: Path | None) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            raise expected("a list in [ ]", value)
        return tuple(read_at(index, form, item, base) for index, item in enumerate(value))

    return Form(read, {"type": "array", "items": form.schema})


def set_of(form: Form) -> Form:
    """A list in which a repeat means nothing."""
    return list_of(form).then(lambda items: tuple(dict.fromkeys(items)))


def mapping_of(form: Form) -> Form:
    """The form of an object with any keys. Those whose value is null are left out."""

    def read(value: object, base: Path | None) -> dict[str, Any]:
        return {
            read_key(key): read_at(key, form, item, base)
            for key, item in entries(value).items()
            if item is not None
        }

    return Form(read, {"type": "object", "additionalProperties": nullable(form.schema)})


def entries(value: object) -> Mapping[Any, Any]:
    """The value, which must be an object."""
    if not isinstance(value, Mapping):
        raise expected("an object in { }", value)
    return value


def nullable(schema: Schema) -> Schema:
    """A schema that also allows null."""
    return {"anyOf": [schema, {"type": "null"}]}


def record(
    struct: type[msgspec.Struct],
    *,
    build: Callable[..., Any] | None = None,
    unstored: Mapping[str, Form] = {},
    hints: Mapping[str, str] = {},
) -> Form:
    """An object with the fields of `struct`, or such a struct built by hand.

    `build` gets the fields that were given. `unstored` are further keys, which are only checked.
    `hints` maps keys that people guess to the right ones.
    """
    annotations = get_type_hints(struct, include_extras=True)
    fields = msgspec.structs.fields(struct)
    stored: dict[str, Form] = {f.name: annotations[f.name].__metadata__[0] for f in fields}
    forms = {**stored, **unstored}
    required = [field.name for field in fields if field.required]

    def unknown(key: str) -> Invalid:
        hint = hints.get(key.lower())
        remedy = f"did you mean {show(hint)}?" if hint else advice(key, forms)
        return Invalid(f"unknown key; {remedy}", key)

    def read(value: object, base: Path | None) -> Any:
        if isinstance(value, struct):
            value = {
                f.name: item for f in fields if (item := getattr(value, f.name)) is not f.default
            }
        given = {}
        for key, item in entries(value).items():
            if key not in forms:
                raise unknown(read_key(key))
            if item is not None:
                item = read_at(key, forms[key], item, base)
                if key in stored:
                    given[key] = item
        for key in required:
            if key not in given:
                raise Invalid(f"{show(key)} is missing; add it")
        return (build or struct)(**given)

    properties = {
        key: form.schema if key in required else nullable(form.schema)
        for key, form in forms.items()
    }
    schema: Schema = {"type": "object", "properties": properties, "additionalProperties": False}
    if required:
        schema["required"] = required
    return Form(read, schema)
