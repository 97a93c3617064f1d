"""What a filter is, and the account that is kept of what each one did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, count
from operator import ne
from typing import Any

from jaxlm.corpus import Document
from jaxlm.errors import UserError

EXAMPLES_EACH, EXAMPLE_CHARACTERS = 3, 200


@dataclass(frozen=True)
class Dropped:
    """A filter's answer for a document that it drops. The report counts drops by `reason`."""

    reason: str


Filter = Callable[[Sequence[Document]], Sequence[Document | Dropped]]
"""For each document, in order: the document, an edited copy of it, or `Dropped`."""
Edits = dict[str, dict[str, Any]]
"""By filter: how many `documents` it edited, the `bytes` that they lost, and `examples`."""


def on_prose(rule: Callable[[Document], str | Dropped]) -> Filter:
    """A filter from a rule that gives one document's new text. Chats and prompts pass untouched."""

    def apply(document: Document) -> Document | Dropped:
        result = document.text if document.is_dialogue else rule(document)
        if isinstance(result, Dropped):
            return result
        return document if result == document.text else replace(document, text=result)

    return lambda documents: list(map(apply, documents))


@dataclass
class FilterChain:
    """Documents on their way through filters. A dropped one stays in its place, with its reason."""

    documents: list[Document]
    reasons: list[str]
    """Empty for a document that is kept."""
    lost_bytes: list[int]
    """What edits have taken from each."""
    edits: Edits = field(default_factory=dict)
    redact: Callable[[str], str] = str
    """Applied to the examples, which must not show what masking hides."""

    def kept(self) -> list[int]:
        return [number for number, reason in enumerate(self.reasons) if not reason]

    def apply(self, name: str, step: Filter, among: Sequence[int] | None = None) -> None:
        """Run a filter on the documents that are still kept, or on those numbered in `among`."""
        numbers = self.kept() if among is None else among
        results = step([self.documents[number] for number in numbers]) if numbers else []
        if not isinstance(results, Sequence) or len(results) != len(numbers):
            raise UserError(
                f"The filter {name} must return a list as long as the one that it is given. "
                "Put Dropped(reason) in the place of a document that it drops."
            )
        for number, result in zip(numbers, results, strict=True):
            if result is self.documents[number]:
                continue
            if isinstance(result, Document):
                self._edit(name, number, result)
            elif isinstance(result, Dropped):
                self.reasons[number] = str(result.reason or name)
            else:
                raise UserError(
                    f"The filter {name} returned {type(result).__name__} for a document. "
                    "Return the document, a copy made by dataclasses.replace, or Dropped(reason)."
                )

    def _edit(self, name: str, number: int, new: Document) -> None:
        old, self.documents[number] = self.documents[number], new
        if new.text == old.text:
            return
        if new.is_dialogue and replace(new, text=old.text) == old:
            raise UserError(
                f"The filter {name} changed only the text of the dialogue in {old.source}, line {old.line}. "
                "What is trained on is its messages, or its prompt and response: change those too."
            )
        lost = len(old.text.encode()) - len(new.text.encode())
        self.lost_bytes[number] += lost
        edits = self.edits.setdefault(name, {"documents": 0, "bytes": 0, "examples": []})
        edits["documents"] += 1
        edits["bytes"] += lost
        if len(edits["examples"]) < EXAMPLES_EACH:
            edits["examples"].append({"source": old.source, "line": old.line} | self._change(old, new))

    def _change(self, old: Document, new: Document) -> dict[str, str]:
        """The lines that differ, from just before their first difference."""
        before, after = _lines_only_in(old.text, new.text), _lines_only_in(new.text, old.text)
        differences = compress(count(), map(ne, before, after))
        start = max(0, next(differences, len(after)) - EXAMPLE_CHARACTERS // 5)
        shown = slice(start, start + EXAMPLE_CHARACTERS)
        return {"before": self.redact(before)[shown], "after": self.redact(after)[shown]}


def _lines_only_in(text: str, other: str) -> str:
    shared = set(other.split("\n"))
    return "\n".join(line for line in text.split("\n") if line.strip() and line not in shared)


def sum_edits(parts: Sequence[Edits]) -> Edits:
    """The totals of several parts, with the first examples that differ from each other."""
    total: Edits = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        own = [part[name] for part in parts if name in part]
        examples: dict[str, Any] = {}
        for example in (example for each in own for example in each["examples"]):
            examples.setdefault(example["before"], example)
        total[name] = {key: sum(each[key] for each in own) for key in ("documents", "bytes")}
        total[name]["examples"] = list(examples.values())[:EXAMPLES_EACH]
    return total
