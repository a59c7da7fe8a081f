"""`compile`: a JAX function as an IREE module for one device, specialised to each shape of its arguments."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ternq_iree.errors import TernqError
from ternq_iree.frontend import cache, tracing
from ternq_iree.frontend.explanation import Explanation
from ternq_iree.options import Options
from ternq_iree.runtime import detect
from ternq_iree.runtime.arrays import DeviceArray, Spec, put
from ternq_iree.runtime.backends import backend_for, check_threads
from ternq_iree.runtime.program import Program, Signature
from ternq_iree.tuning import tuning_with

_PYTHON_SCALARS = (bool, int, float)


def compile(
    fn: Callable[..., Any],
    *examples: Any,
    target: str | None = None,
    arch: str | None = None,
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
    threads: int | None = None,
    tuning: str | os.PathLike[str] | None = None,
    kernel: str | None = None,
) -> "Compiled":
    """Compile a JAX function that may use `matmul`, `take` and `expert_matmul`.

    Like `jax.jit`, it compiles at the first call for each shape. With `examples` (arrays or `jax.ShapeDtypeStruct`s) it
    compiles for those now, which needs no device. With no `target` it takes the best device present; with no `arch`,
    the target's device that is present. `threads` limits the CPU cores, `tuning` names a file from `ternq-iree tune`,
    and `kernel` forces a kernel family.
    """
    if not callable(fn):
        raise TernqError(f"compile needs a function, got {type(fn).__name__}")
    check_threads(threads)
    options = Options(detect.resolve_device(target, arch), tuning_with(tuning), kernel)
    static, donated = _positions(static_argnums, "static_argnums"), _positions(donate_argnums, "donate_argnums")
    compiled = Compiled(fn, options, threads, static, donated)
    if examples:
        compiled._specialize(examples, {})
    return compiled


class _Specialization:
    def __init__(self, traced: tracing.Traced, arguments: tuple[Spec, ...], options: Options, threads: int | None):
        present = [position for position, spec in enumerate(arguments) if spec.nbytes]
        self.options = options = dataclasses.replace(
            options, donated=tuple(present.index(position) for position in options.donated if position in present)
        )
        self.traced, self.built = traced, cache.built(traced.program, traced.located, options)
        signature = Signature(arguments, traced.results, options.donated, self.built.updates)
        threads = 1 if traced.is_small else threads
        self.program = Program(self.built.vmfb, signature, traced.parameters, options.device, threads)


class Compiled:
    """What `compile` returns. `explain` and `ir` describe the shapes that were last compiled or called."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        threads: int | None = None,
        static: tuple[int, ...] = (),
        donated: tuple[int, ...] = (),
    ):
        self._function, self._options, self._threads = function, options, threads
        self._static, self._donated = static, donated
        self._specializations: dict[tuple[Any, ...], _Specialization] = {}
        self._latest: _Specialization | None = None

    @property
    def target(self) -> str:
        return self._options.device.target

    @property
    def arch(self) -> str:
        return self._options.device.arch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        specialization, leaves = self._specialize(args, kwargs)
        return specialization.traced.result_tree.unflatten(specialization.program(leaves))

    def device_put(self, value: Any) -> Any:
        """A pytree of arrays, copied to this function's device."""
        backend = backend_for(self.target)
        return jax.tree.map(lambda leaf: put(backend, leaf, _canonical_dtype(leaf)), value)

    def explain(self) -> Explanation:
        """Each ternq op's kernel and tiling, and the reason for them."""
        return Explanation(self._described("explain").built.steps)

    def ir(self, stage: str = "ternq") -> str:
        """The IR after a stage: stablehlo, ternq, tiled, kernels, parameters, input, flow, stream, hal or vm."""
        from ternq_iree.frontend import build

        latest = self._described("ir")
        return build.text_at(latest.traced.located, latest.options, stage)

    def _program(self, *args: Any) -> tuple[Program, list[Any]]:
        """For benchmarks: the program for these arguments, and the flat arguments that it takes."""
        specialization, leaves = self._specialize(args, {})
        return specialization.program, leaves

    def _described(self, method: str) -> _Specialization:
        if self._latest is None:
            raise TernqError(f"{method}() needs shapes; call the function first, or give compile example arguments")
        return self._latest

    def _specialize(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Specialization, list[Any]]:
        statics = _pick(self._static, args, "static_argnums") if self._static else {}
        if statics:
            args = tuple(None if position in statics else argument for position, argument in enumerate(args))
        leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
        kinds = [leaf._spec if type(leaf) is DeviceArray else _kind_of(leaf) for leaf in leaves]
        key = tree, *kinds, *[(type(value), value) for value in statics.values()]
        try:
            found = self._specializations.get(key)
        except TypeError:
            raise TernqError(f"static arguments must be hashable, got {list(statics.values())!r}") from None
        if found is None:
            found = self._specializations.setdefault(key, self._compile(args, tree, leaves, statics))
        self._latest = found
        return found, leaves

    def _compile(self, args: tuple[Any, ...], tree: Any, leaves: list[Any], statics: dict[int, Any]) -> _Specialization:
        def flat_function(*values: Any) -> Any:
            dynamic, keywords = tree.unflatten(values)
            return self._function(*(statics.get(i, argument) for i, argument in enumerate(dynamic)), **keywords)

        donated = _pick(self._donated, args, "donate_argnums")
        if donated.keys() & statics.keys():
            raise TernqError(
                f"an argument cannot be both static and donated, got {sorted(donated.keys() & statics.keys())}"
            )
        owners = [position for position, argument in enumerate(args) for _ in jax.tree.leaves(argument)]
        options = dataclasses.replace(self._options, donated=tuple(i for i, o in enumerate(owners) if o in donated))
        specs = tuple(Spec(tuple(np.shape(leaf)), _canonical_dtype(leaf)) for leaf in leaves)
        abstract = [
            jax.ShapeDtypeStruct(*spec, weak_type=type(leaf) in (int, float))
            for spec, leaf in zip(specs, leaves, strict=True)
        ]
        return _Specialization(tracing.trace(flat_function, abstract), specs, options, self._threads)


def _kind_of(leaf: Any) -> object:
    return type(leaf) if type(leaf) in _PYTHON_SCALARS else (tuple(np.shape(leaf)), _canonical_dtype(leaf))


def _canonical_dtype(leaf: Any) -> np.dtype:
    """As JAX would see it: 64 bits become 32."""
    if isinstance(leaf, jax.core.Tracer):
        raise TernqError(
            "a compiled function cannot run inside jax.jit, vmap or grad; compile the outer function instead"
        )
    if type(leaf) not in _PYTHON_SCALARS and not hasattr(leaf, "dtype"):
        raise TernqError(
            f"arguments must be pytrees of arrays and numbers, got {leaf!r}; list others in static_argnums"
        )
    dtype = np.dtype(type(leaf)) if type(leaf) in _PYTHON_SCALARS else leaf.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
        dtype = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
    tracing.check_dtype(dtype)
    return dtype


def _positions(numbers: Any, name: str) -> tuple[int, ...]:
    positions = tuple(numbers) if isinstance(numbers, Sequence) else () if numbers is None else (numbers,)
    if not all(isinstance(position, int) for position in positions):
        raise TernqError(f"{name} must be an integer or a sequence of integers, got {numbers!r}")
    return positions


def _pick(positions: tuple[int, ...], args: tuple[Any, ...], name: str) -> dict[int, Any]:
    if not all(-len(args) <= position < len(args) for position in positions):
        raise TernqError(f"{name} is {positions}, but the call has {len(args)} positional arguments")
    return {position % len(args): args[position] for position in positions}
