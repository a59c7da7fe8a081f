"""The functions that a model is compiled into. `sequence` calls them, and an artifact holds them under their names."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ternq_iree as tq
from ternq_iree.llm import sampling
from ternq_iree.llm.architectures import Config, Weights
from ternq_iree.llm.decoder import forward
from ternq_iree.llm.sequence import KEY, POSITION, RECENT, STATE_SHAPE, TOKEN, Sizes


def compiler(
    config: Config, weights: Weights, sizes: Sizes, progress: Callable[[str], object], **options: Any
) -> Callable[[str], Any]:
    """Gives each function by name, compiled when it is first asked for. `options` are `tq.compile`'s."""
    run = functools.partial(forward, config, weights)

    def decode(state: Any, knobs: Any, caches: list[Any]) -> Any:
        """One token in and the next one out, with no word from the host between two calls."""
        position = state[POSITION, 0]
        logits, caches = run(state[TOKEN, :1], position, caches)
        values, ids = tq.nn.top_k(logits[0], min(sampling.CANDIDATES, sizes.vocabulary))
        token = sampling.choose(values, ids, knobs, state[KEY, 0], position)
        rows, columns = (jax.lax.broadcasted_iota(np.int32, STATE_SHAPE, axis) for axis in (0, 1))
        takes_token = (rows == TOKEN) | (rows == RECENT) & (columns == position & STATE_SHAPE[1] - 1)
        return jnp.where(takes_token, token, state + (rows == POSITION)), logits, caches

    def prefill(tokens: Any, position: Any, caches: list[Any]) -> Any:
        return run(tokens, position, caches)[1]

    def integers(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, np.int32)

    caches = [jax.ShapeDtypeStruct(sizes.cache, np.float16)] * sizes.layers
    functions: dict[str, tuple[Any, ...]] = {"decode": (decode, integers(*STATE_SHAPE), np.zeros(3, np.float32))}
    functions |= {f"prefill{count}": (prefill, integers(count), integers()) for count in sizes.prefills}
    functions |= {f"score{count}": (run, integers(count), integers()) for count in sizes.scorings}

    @functools.cache
    def compiled(name: str) -> Any:
        progress(f"compiling {name}")
        return tq.compile(*functions[name], caches, donate_argnums=2, **options)

    return compiled
