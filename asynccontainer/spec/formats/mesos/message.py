"""Reading a job file's objects, so that every key is used, reported as ignored, or refused."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from asynccontainer.spec import forms
from asynccontainer.spec.forms import Form
from asynccontainer.spec.problems import Invalid, Place, show

_ANYTHING = forms.plain(lambda value: value)
_LIST = forms.list_of(_ANYTHING)
_OBJECT = forms.plain(forms.entries)
_LIKENESS_OF_A_TYPO = 0.8


class Message:
    """One object of the file. It is false if it is absent or empty."""

    def __init__(self, data: Mapping[Any, Any], base: Path | None, place: Place = ()) -> None:
        self.base = base
        self._data = data
        self._place = place
        self._known: set[str] = set()
        self._ignored: list[str] = []
        self._children: list[Message] = []

    def __bool__(self) -> bool:
        return bool(self._data)

    def has(self, key: str) -> bool:
        """Whether the key has a value. The key counts as known from then on."""
        self._known.add(key)
        return self._data.get(key) is not None

    def get(self, key: str, form: Form = _ANYTHING, default: Any = None) -> Any:
        """The key's value as `form` reads it, or the default."""
        return self.check(self._data[key], form, key) if self.has(key) else default

    def need(self, key: str, form: Form = forms.TEXT) -> Any:
        """Like `get`, for a key that is required."""
        if not self.has(key):
            raise self.fault(f"{show(key)} is missing; add it")
        return self.get(key, form)

    def check(self, value: object, form: Form, *steps: str | int) -> Any:
        """Read a value that stands at `steps` from here, or was made from what stands there."""
        try:
            return form.read(value, self.base)
        except Invalid as problem:
            raise self.fault(problem.cause, *steps, *problem.place) from None

    def child(self, key: str) -> "Message":
        """The object at the key, which is empty if the key is absent."""
        return self._adopt(self.get(key, default={}), key)

    def children(self, key: str) -> list["Message"]:
        """The objects in the list at the key."""
        return [self._adopt(item, key, at) for at, item in enumerate(self.get(key, _LIST, ()))]

    def skip(self, *keys: str) -> None:
        """Pass over keys that are mere bookkeeping, without a warning."""
        self._known.update(keys)

    def ignore(self, *keys: str) -> None:
        """Pass over keys that have no effect here. Those with a value go into the warning."""
        self._ignored += [key for key in keys if self._says_something(key)]

    def ignore_whole(self, label: str) -> None:
        """Pass over this whole object, which the warning calls `label`."""
        self._known.update(key for key in self._data if isinstance(key, str))
        self._ignored.append(label)

    def refuse(self, key: str, remedy: str) -> None:
        """Raise Invalid if this unsupported key has a value."""
        if self._says_something(key):
            raise self.fault(f"this is not supported; {remedy}", key)

    def fault(self, cause: str, *steps: str | int) -> Invalid:
        """The error for what stands at `steps` from here."""
        return Invalid(cause, *self._place, *steps)

    def leftovers(self) -> Iterator[str]:
        """What was ignored. Both systems drop unknown keys, so only a misspelt one is an error."""
        unknown = [key for key in self._data if key not in self._known]
        by_lower_case = {key.lower(): key for key in self._known}
        for key in unknown[:100]:
            word = self.check(key, forms.plain(forms.read_key))[:100].lower()
            if near := get_close_matches(word, by_lower_case, 1, _LIKENESS_OF_A_TYPO):
                raise self.fault(f"unknown key; did you mean {show(by_lower_case[near[0]])}?", key)
        yield from (self._name(key) for key in self._ignored)
        yield from (f"{self._name(key)} (unknown)" for key in unknown)
        for child in self._children:
            yield from child.leftovers()

    def _name(self, key: str) -> str:
        steps = (step for step in (*self._place, key) if isinstance(step, str))
        return ".".join(step if step.isidentifier() else show(step) for step in steps)[:200]

    def _says_something(self, key: str) -> bool:
        return self.has(key) and self._data[key] not in (False, "", [], {})

    def _adopt(self, value: object, *steps: str | int) -> "Message":
        child = Message(self.check(value, _OBJECT, *steps), self.base, (*self._place, *steps))
        self._children.append(child)
        return child
