"""JAX's random keys among a function's arguments and results. The compiled code sees only their integers.

A key that comes out is JAX's own, around integers that stay on our device. Only private names give such a key.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src.interpreters.mlir import ir_constant, register_constant_handler

from ternq_iree.runtime.arrays import DeviceArray
from ternq_iree.runtime.jax_types import register_with_jax


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class _KeyData:
    data: Any
    generator: Any

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return [(jax.tree_util.GetAttrKey("data"), self.data)], self.generator

    @classmethod
    def tree_unflatten(cls, generator: Any, children: Any) -> Any:
        """A call's result becomes a key here, which saves each call a walk through its results."""
        [data] = children
        return on_device(data, generator) if type(data) is DeviceArray else cls(data, generator)


class _Integers(DeviceArray):
    """A key hands many questions on to its integers, as to a JAX array. A copy in JAX answers them."""

    __slots__ = ("_copy", "array")

    def __init__(self, array: DeviceArray):
        super().__init__(array._backend, None, array._spec)
        self.array, self._copy = array, None

    def _live_buffer(self) -> Any:
        return self.array._live_buffer()

    def __jax_array__(self) -> Any:
        if self._copy is None:
            with jax.ensure_compile_time_eval():
                self._copy = super().__jax_array__()
        return self._copy

    def __repr__(self) -> str:
        return repr(self.array)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__jax_array__(), name)

    def __reduce__(self) -> Any:
        return self.__jax_array__().__reduce__()


register_with_jax(_Integers)
register_constant_handler(_Integers, lambda integers, *_: ir_constant(np.asarray(integers)))


@functools.cache
def _maker(generator: Any) -> Any:
    shape = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=generator))).shape
    with jax.ensure_compile_time_eval():
        example: Any = jax.random.wrap_key_data(jax.device_put(np.zeros(shape, np.uint32)), impl=generator)
    kind: Any = type(example)
    return functools.partial(kind, example._impl)


def on_device(integers: DeviceArray, generator: Any) -> Any:
    return _maker(generator)(_Integers(integers))


def is_key(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return dtype is not None and not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def integers_of(key: Any) -> Any:
    """Wherever they are. None for what is no key."""
    if type(own := getattr(key, "_base_array", None)) is _Integers:
        return own.array
    if not is_key(key):
        return None
    return jax.eval_shape(jax.random.key_data, key) if type(key) is jax.ShapeDtypeStruct else jax.random.key_data(key)


def generator_of(key: Any) -> Any:
    if type(key) is not jax.ShapeDtypeStruct:
        return jax.random.key_impl(key)
    found = []
    jax.eval_shape(lambda traced: found.append(jax.random.key_impl(traced)), key)
    return found[0]


def unwrapped(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: _KeyData(integers_of(leaf), generator_of(leaf)) if is_key(leaf) else leaf, tree)


def wrapped(tree: Any) -> Any:
    """The inverse of `unwrapped`, while tracing."""

    def wrap(node: Any) -> Any:
        return jax.random.wrap_key_data(node.data, impl=node.generator) if _is_data(node) else node

    return jax.tree.map(wrap, tree, is_leaf=_is_data)


def _is_data(node: Any) -> bool:
    return isinstance(node, _KeyData)
