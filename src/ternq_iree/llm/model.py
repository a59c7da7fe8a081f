"""`Model`: a language model, from a file to text."""

import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import ternq_iree as tq
from ternq_iree.artifacts.folder import MANIFEST
from ternq_iree.errors import TernqError
from ternq_iree.formats import check_precision
from ternq_iree.llm import hub, vocabulary
from ternq_iree.llm.sampling import Sampling
from ternq_iree.llm.sequence import Sequence, Sizes
from ternq_iree.llm.tokenizer import Tokenizer
from ternq_iree.runtime import load_artifact

_DEFAULT_CONTEXT = 4096
_DESCRIPTION, _VERSION = "model.json", 1  # in an artifact


class ContextLimitWarning(UserWarning):
    """Generation stopped because the context was full."""


class Model:
    """Make one with `load`. Several threads may use it, and each running generation has a cache of its own."""

    def __init__(self, sizes: Sizes, function: Callable[[str], Any], words: Callable[[], vocabulary.Vocabulary]):
        self._sizes, self._function, self._vocabulary = sizes, function, functools.cache(words)
        self._idle: list[Sequence] = []

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        context: int | None = None,
        precision: str = "int8",
        type_ids: Any = None,
        progress: Callable[[str], object] = lambda _: None,
        **options: Any,
    ) -> "Model":
        """Open a GGUF file, a safetensors folder, an artifact from `save`, or a Hugging Face name.

        `context` is the most tokens of a prompt and its answer together; by default 4096, or the model's limit if less.
        `options` are `compile`'s `target`, `arch`, `triple`, `threads`, `tuning` and `kernel`. Each function is
        compiled when it is first needed, and `progress` is told of the slow steps.
        """
        if unknown := options.keys() - {"target", "arch", "triple", "threads", "tuning", "kernel"}:
            raise TernqError(f"Model.load has no option {min(unknown)!r}")
        if context is not None and (type(context) is not int or context < 2):
            raise TernqError(f"context must be an integer from 2 on, got {context!r}")
        check_precision(precision)
        path = hub.locate(source)
        if (path / MANIFEST).exists():
            return cls._from_artifact(path, context, precision, **options)
        from ternq_iree.llm import architectures, programs  # an artifact needs no JAX

        on_cpu = tq.compile(abs, **options).target == "llvm-cpu"  # which also checks the options before the wait
        progress(f"reading {source}")
        file = tq.load(path, type_ids=type_ids)
        config, weights = architectures.read(file, precision)
        if (context := context or min(_DEFAULT_CONTEXT, config.trained_context)) > config.trained_context:
            warnings.warn(f"the model was trained for {config.trained_context} tokens, not {context}", stacklevel=2)
        cache = 2, config.key_heads, context, config.head_size
        sizes = Sizes(len(weights.layers), cache, len(weights.head), (32,) if on_cpu else (32, 512))
        if "general.architecture" in file.metadata:
            words = functools.partial(vocabulary.from_gguf, file.metadata)
        else:
            words = functools.partial(vocabulary.from_folder, path if path.is_dir() else path.parent, file.metadata)
        return cls(sizes, programs.compiler(config, weights, sizes, progress, **options), words)

    @classmethod
    def _from_artifact(cls, path: Path, context: int | None, precision: str, **options: Any) -> "Model":
        artifact = load_artifact(path, target=options.pop("target", None), threads=options.pop("threads", None))
        if _DESCRIPTION not in artifact._files:
            raise TernqError(f"{path} holds functions, and no model from Model.save; open it with load_artifact")
        saved = json.loads(bytes(artifact._files[_DESCRIPTION]))
        if saved["version"] > _VERSION:
            raise TernqError(f"{path} holds a model of version {saved['version']}; upgrade ternq-iree")
        sizes = Sizes(**saved["sizes"])
        fixed = [name for name, value in options.items() if value is not None]
        if (
            fixed := fixed
            + ["context"] * (context not in (None, sizes.context))
            + ["precision"] * (precision != "int8")
        ):
            raise TernqError(f"an artifact's {fixed[0]} was fixed when it was saved; load the model's own file instead")
        return cls(sizes, artifact.__getitem__, lambda: vocabulary.Vocabulary(**saved["vocabulary"]))

    @property
    def context(self) -> int:
        return self._sizes.context

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """With `encode(text)` and `decode(ids)`."""
        return Tokenizer(self._vocabulary())

    def logits(self, tokens: Any) -> np.ndarray:
        """float32 `[len(tokens), vocabulary]`: for each token, the scores of the one after it."""
        with self._sequence() as sequence:
            return sequence.score(self._checked(tokens, room=0))

    def generate(self, prompt: Any, **options: Any) -> str:
        """The whole of `stream`'s text."""
        return "".join(self.stream(prompt, **options))

    def stream(
        self,
        prompt: Any,
        *,
        max_tokens: int | None = None,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        seed: int | None = None,
        chat: bool | None = None,
    ) -> Iterator[str]:
        """The answer to `prompt`, piece by piece, until the model ends it, `max_tokens`, or the context is full.

        `prompt` is text, a list of `{"role": ..., "content": ...}`, or token ids. Text becomes a user's message if the
        model has a chat template, unless `chat` is False. A temperature of 0 is greedy, and a `top_k` of 0 keeps all.
        """
        if max_tokens is not None and (not isinstance(max_tokens, int | np.integer) or max_tokens < 0):
            raise TernqError(f"max_tokens must be an integer from 0 on, got {max_tokens!r}")
        tokens = self._checked(self._encode(prompt, chat), room=1)
        answer = self._answer(tokens, max_tokens, Sampling(temperature, top_k, top_p, seed))
        return self.tokenizer._pieces(answer, tokens.tolist())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an artifact, which `load` opens without JAX or the compiler."""
        from ternq_iree.artifacts.saving import save_with

        parts = {"sizes": self._sizes, "vocabulary": self._vocabulary()}
        saved = {"version": _VERSION} | {name: dataclasses.asdict(part) for name, part in parts.items()}  # type: ignore[call-overload]
        functions = {name: self._function(name) for name in self._sizes.function_names}
        save_with(path, functions, {_DESCRIPTION: json.dumps(saved).encode()})

    def _encode(self, prompt: Any, chat: bool | None) -> Any:
        if isinstance(prompt, str):
            if not (self._vocabulary().template if chat is None else chat):
                return self.tokenizer.encode(prompt)
            prompt = [{"role": "user", "content": prompt}]
        if not isinstance(prompt, list | tuple) or not any(isinstance(item, Mapping) for item in prompt):
            return prompt
        for message in prompt:
            if not all(
                isinstance(message, Mapping) and isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise TernqError(f"a message has a role and a content, both text; got {message!r:.80}")
        return self.tokenizer._encode_chat(prompt)

    def _checked(self, tokens: Any, room: int) -> np.ndarray:
        ids, vocabulary = np.asarray(tokens), self._sizes.vocabulary
        if not ids.size:
            raise TernqError("the prompt has no tokens; give at least one")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise TernqError(f"tokens are a list of integers, got {tokens!r:.60}")
        if ids.min() < 0 or ids.max() >= vocabulary:
            raise TernqError(f"token ids go from 0 to {vocabulary - 1}, got {ids.min()} to {ids.max()}")
        if len(ids) + room > self.context:
            raise TernqError(
                f"the prompt has {len(ids)} tokens, and the context of {self.context} has room for "
                f"{self.context - room}; shorten it, or load the model with a larger context"
            )
        return ids

    def _answer(self, prompt: np.ndarray, most: int | None, sampling: Sampling) -> Iterator[int]:
        room, stops = self.context - len(prompt), set(self._vocabulary().stop_ids)
        with self._sequence() as sequence:
            sequence.feed(prompt[:-1])
            for token in sequence.continuation(prompt[-1], room if most is None else min(most, room), sampling):
                if token in stops:
                    return
                yield token
        if most is None or most > room:
            message = f"the answer was cut at the context limit of {self.context} tokens; load with a larger context"
            warnings.warn(message, ContextLimitWarning, stacklevel=2)

    @contextlib.contextmanager
    def _sequence(self) -> Iterator[Sequence]:
        """A cache that is used again keeps its addresses, and with them a GPU's recorded graphs."""
        try:
            sequence = self._idle.pop()
        except IndexError:
            sequence = Sequence(self._sizes, self._function)
        sequence.position = 0
        with contextlib.suppress(GeneratorExit):  # a stream that is dropped leaves its cache whole; an error may not
            yield sequence
        self._idle[:] = [sequence]
