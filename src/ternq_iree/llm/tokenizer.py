"""Text and conversations to token ids, and ids back to text."""

import datetime
import functools
import json
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ternq_iree.errors import TernqError
from ternq_iree.llm.vocabulary import Vocabulary

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary):
        self._vocabulary = vocabulary
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(vocabulary.definition)
            self._library = loaded.compile() if hasattr(loaded, "compile") else loaded  # a step from version 1 on
        except Exception as error:  # the library raises nothing narrower
            raise TernqError(f"the model's tokenizer is not valid: {error}") from None

    def encode(self, text: str) -> list[int]:
        """With the token that begins a text, if the model wants one. Control tokens that it spells out are read."""
        ids, first = self._ids(text, whole=True), self._vocabulary.first_ids
        return ids if ids[: len(first)] == first else first + ids

    def decode(self, ids: Iterable[int]) -> str:
        """Control tokens give no text."""
        return self._library.decode([int(id) for id in ids], skip_special_tokens=True)

    @functools.cached_property
    def _controls(self) -> re.Pattern[str]:
        added = json.loads(self._vocabulary.definition).get("added_tokens", [])
        return re.compile("|".join(re.escape(token["content"]) for token in added if token["special"]) or "(?!)")

    def _encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """A control token that a message spells out is cut in two, so that it stays text and cannot end the turn."""
        spelled, cut = self._controls, uuid.uuid4().hex
        guarded = [
            {**message, "content": spelled.sub(lambda found: found[0][:1] + cut + found[0][1:], message["content"])}
            for message in messages
        ]
        return [id for piece in self._render(guarded).split(cut) for id in self._ids(piece, whole=False)]

    def _pieces(self, ids: Iterable[int], before: Sequence[int]) -> Iterator[str]:
        """The text of ids as they come, in whole characters. How a token reads may depend on those `before` it."""
        window, shown = list(before[-1:]), len(before[-1:])
        for id in ids:
            window.append(id)
            if not (text := self.decode(window)).endswith(_INCOMPLETE):
                if new := text[len(self.decode(window[:shown])) :]:
                    yield new
                    window = window[shown:]
                shown = len(window)
        if rest := self.decode(window)[len(self.decode(window[:shown])) :]:
            yield rest

    def _ids(self, text: str, whole: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TernqError(f"the prompt is not valid Unicode: {error}") from None
        return list(self._library.encode(text, add_special_tokens=whole).ids)

    def _render(self, messages: list[dict[str, Any]]) -> str:
        """The template comes with the file, so it runs in a sandbox."""

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        if not self._vocabulary.template:
            raise TernqError("the model has no chat template; give it plain text")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        helpers = {"raise_exception": refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
        try:
            template = sandbox.from_string(self._vocabulary.template, helpers | self._vocabulary.special)
            return template.render(messages=messages, add_generation_prompt=True)
        except Exception as error:  # a template can raise anything
            raise TernqError(f"the model's chat template failed: {error}; chat=False goes without it") from None
