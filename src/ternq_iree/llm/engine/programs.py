"""The functions that a model is compiled into. `State` calls them, and an artifact holds them under their names."""

import functools
import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ternq_iree as tq
from ternq_iree.core.devices import Device, device_named
from ternq_iree.frontend.together import compile_together
from ternq_iree.llm.blocks.batch import Batch
from ternq_iree.llm.blocks.decoder import Decoder
from ternq_iree.llm.engine import sampling
from ternq_iree.llm.engine.carry import KEY, POSITION, ROWS, SLOT, TOKEN, WINDOW, advanced
from ternq_iree.llm.engine.layout import PASS, Layout
from ternq_iree.llm.engine.room import Placement
from ternq_iree.llm.engine.sampling import COUNT, KNOBS, SEEN
from ternq_iree.llm.engine.state import Engine

# The sizes of a prompt's chunks, and the most padding that one is worth. A CPU pays in full for padding, and its
# matmuls gain nothing above 32 tokens. But attention reads the whole cache for each chunk, and has a workgroup for each
# 64 queries: on Zen 5, chunks of 128 are a third faster after 3584 tokens, and those of 256 no more.
_CPU_PREFILLS = (32, 128), 31
_GPU_PREFILLS = (32, 512), 383  # so 512 is taken from a quarter on
# 512 tokens fill a smaller GPU, whose driver may also take a longer submission for a hang.
_LARGE_GPU_PREFILLS, _LARGE_GPU_UNITS = ((32, 512, 2048), 383), 64
# With many users, a GPU reads so many of the smallest chunks in one pass. That takes an H100 under four of their own.
_CPU_GROUP, _GPU_GROUP = 0, 8
_integers = functools.partial(jax.ShapeDtypeStruct, dtype=np.int32)
_floats = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)


@dataclass(frozen=True)
class _Functions:
    """Methods and not closures: the cache then sees all that their code depends on, and a hit needs no tracing.

    The last argument of each is donated. `state` is the flat arrays of all blocks.
    """

    decoder: Decoder
    slots: int
    context: int
    shared_positions: int = 0

    def shapes(self) -> tuple[Any, Any]:
        """Of the state, and of a slot's snapshot."""
        state = self.decoder.state_shapes(self.slots, self.context)
        return state, jax.eval_shape(self.decoder.snapshot, state, _integers(()))

    def score(self, batch: Any, state: list[Any]) -> tuple[Any, list[Any]]:
        return self._step(Batch.unpacked(batch), state)

    def prefill(self, batch: Any, state: list[Any]) -> list[Any]:
        return self.score(batch, state)[1]

    def decode(self, carry: Any, knobs: Any, state: list[Any]) -> Any:
        """For each lane one token in and the next one out, chosen with no penalties."""
        logits, state = self._step(Batch(carry[TOKEN].reshape(-1, 1), carry[POSITION], carry[SLOT]), state)
        return advanced(carry, _chosen(logits, carry, knobs)), logits, state

    def snapshot(self, slot: Any, state: list[Any]) -> tuple[list[Any], list[Any]]:
        return jax.tree.leaves(self.decoder.snapshot(self._nested(state), slot)), state

    def restore(self, slot: Any, snapshot: Any, state: list[Any]) -> list[Any]:
        saved = jax.tree.unflatten(jax.tree.structure(self.shapes()[1]), snapshot)
        return jax.tree.leaves(self.decoder.restore(self._nested(state), slot, saved))

    def share(self, source_target_first: Any, state: list[Any]) -> list[Any]:
        source, target, first = source_target_first
        return jax.tree.leaves(self.decoder.share(self._nested(state), source, target, first, self.shared_positions))

    def _step(self, batch: Batch, state: list[Any]) -> tuple[Any, list[Any]]:
        logits, states = self.decoder.step(batch, self._nested(state))
        return logits, jax.tree.leaves(states)

    def _nested(self, state: list[Any]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.decoder.state_shapes(self.slots, self.context)), state)


def choose(carry: Any, knobs: Any, logits: Any, tallies: Any) -> tuple[Any, Any]:
    """`decode`'s choice again, with the penalties. Each lane's token goes into its slot's tally."""
    own = tallies.at[carry[SLOT]].get(mode="clip")
    chosen = _chosen(_penalized(logits, own[:, SEEN], own[:, COUNT], carry, knobs), carry, knobs)
    dropping: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
    tallies = tallies.at[carry[SLOT], SEEN, chosen].set(carry[POSITION] + 2, **dropping)
    return advanced(carry, chosen), tallies.at[carry[SLOT], COUNT, chosen].add(1, **dropping)


def verify(carry: Any, knobs: Any, logits: Any, tallies: Any) -> tuple[Any, Any]:
    """The choice of each lane, where the lanes are one sequence's last token and then a draft of its next ones."""
    seen, counts = tallies[carry[SLOT, 0]]
    for lane in range(1, PASS):
        is_drafted = (jnp.arange(PASS)[:, None] >= lane) & (jnp.arange(logits.shape[1]) == carry[TOKEN, lane])
        seen, counts = jnp.where(is_drafted, carry[POSITION, lane] + 1, seen), counts + is_drafted
    return _chosen(_penalized(logits, seen, counts, carry, knobs), carry, knobs), tallies


def _penalized(logits: Any, seen: Any, counts: Any, carry: Any, knobs: Any) -> Any:
    lengths, windows = carry[POSITION, :, None] + 1, carry[WINDOW, :, None]
    return sampling.penalized(logits, seen, counts, knobs[:, :, None], lengths, windows)


def _chosen(logits: Any, carry: Any, knobs: Any) -> Any:
    values, ids = tq.nn.top_k(logits, min(sampling.CANDIDATES, logits.shape[1]))
    return sampling.choose(values, ids, knobs, carry[KEY], carry[POSITION])


def engine_for(decoder: Decoder, slots: int, context: int, progress: Callable[[str], object], **options: Any) -> Engine:
    """Each function is compiled when it is first asked for. `options` are `tq.compile`'s."""
    chosen = tq.compile(decoder.step, donate_argnums=-1, **options)  # without examples, this only checks the options
    device = device_named(chosen.target, chosen.arch)
    layout = layout_for(decoder, slots, context, device)
    calls, compiled, lock = _calls(decoder, layout), dict[str, Any](), threading.Lock()

    def announced(name: str) -> tuple[Any, ...]:
        progress(f"compiling {name}")
        return calls[name]

    def prepare(names: Iterable[str]) -> None:
        if wanted := [name for name in dict.fromkeys(names) if name not in compiled]:
            with lock:
                missing = [name for name in wanted if name not in compiled]
                compiled.update(zip(missing, compile_together(map(announced, missing), like=chosen), strict=True))

    def function(name: str) -> Any:
        if name not in compiled:
            prepare([name])
        return compiled[name]

    def load(name: str) -> None:
        function(name)._latest.program.load()

    return Engine(layout, function, Placement(device, decoder.weight_bytes), prepare, load)


def _calls(decoder: Decoder, layout: Layout) -> dict[str, tuple[Any, ...]]:
    """Each function by its name, with the shapes of its arguments."""
    own, slot = _Functions(decoder, layout.slots, layout.context, layout.shared_positions), _integers(())
    state, snapshot = map(jax.tree.leaves, own.shapes())

    def lanes(width: int) -> tuple[Any, ...]:
        return _integers((ROWS, width)), _floats((KNOBS, width))

    def choosing(width: int) -> tuple[Any, ...]:
        return *lanes(width), _floats((width, layout.vocabulary)), _integers((layout.slots, 2, layout.vocabulary))

    return {
        **{f"decode{width}": (own.decode, *lanes(width), state) for width in layout.widths},
        **{f"choose{width}": (choose, *choosing(width)) for width in layout.widths},
        **{f"prefill{size}": (own.prefill, Batch.packed([], 0, 0, size), state) for size in layout.prefills},
        **{f"score{size}": (own.score, Batch.packed([], 0, 0, size), state) for size in layout.scorings},
        layout.group_name: (own.prefill, _integers((layout.group, layout.prefills[0] + 3)), state),
        "verify": (verify, *choosing(PASS)),
        "share": (own.share, _integers((3,)), state),
        "snapshot": (own.snapshot, slot, state),
        "restore": (own.restore, slot, snapshot, state),
    }


def layout_for(decoder: Decoder, slots: int, context: int, device: Device) -> Layout:
    states, snapshots = _Functions(decoder, slots, context).shapes()
    arrays: list[tuple[tuple[int, ...], str]] = []
    recurrent = []
    for state, snapshot in zip(states, snapshots, strict=True):
        for array in jax.tree.leaves(state):
            if jax.tree.leaves(snapshot):
                recurrent.append(len(arrays))
            arrays.append((array.shape, array.dtype.name))
    on_gpu = _LARGE_GPU_PREFILLS if device.units >= _LARGE_GPU_UNITS else _GPU_PREFILLS
    sizes, most_padding = _CPU_PREFILLS if device.is_cpu else on_gpu
    prefills = [size for size in sizes if size == sizes[0] or size - most_padding < context]  # that a prompt can need
    group = (_CPU_GROUP if device.is_cpu else _GPU_GROUP) if slots > PASS else 0
    # Each function keeps its own scratch: a gate, its partner and their product, and its logits if it gives them.
    vocabulary, scored = len(decoder.head), sum(Layout.scorings) + 2 * slots
    floats = 3 * decoder.widest * (sum(prefills) + group * prefills[0] + scored) + vocabulary * (scored + 2 * slots)
    return Layout(
        slots,
        context,
        arrays,
        vocabulary,
        prefills,
        most_padding=most_padding,
        recurrent_arrays=recurrent,
        snapshot_bytes=sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(snapshots)),
        scratch_bytes=4 * floats,
        group=group,
    )
