"""`compile`: a JAX function as an IREE module for one device, specialised to each shape of its arguments."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ternq_iree.compiler import cache, targets
from ternq_iree.compiler.explanation import Explanation
from ternq_iree.compiler.tuning_files import tuning_with
from ternq_iree.core.devices import Device
from ternq_iree.core.errors import TernqError
from ternq_iree.core.options import Options
from ternq_iree.frontend import checking, random_keys, tracing
from ternq_iree.runtime import detect
from ternq_iree.runtime.arrays import DeviceArray, Spec, put
from ternq_iree.runtime.backends import backend_for, check_threads
from ternq_iree.runtime.program import Program, program_for
from ternq_iree.runtime.signature import Signature

_PYTHON_SCALARS = (bool, int, float)


def compile(
    fn: Callable[..., Any],
    *examples: Any,
    target: str | Sequence[str] | None = None,
    arch: str | Sequence[str] | None = None,
    triple: str | None = None,
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
    threads: int | None = None,
    tuning: str | os.PathLike[str] | None = None,
    kernel: str | None = None,
    pack_weights: str | None = None,
) -> "Compiled":
    """Compile a JAX function that may use `matmul`, `take` and `expert_matmul`.

    Like `jax.jit`, it compiles at the first call for each shape. With `examples` (arrays or `jax.ShapeDtypeStruct`s) it
    compiles for those now, which needs no device. With no `target` it takes the best device present; with no `arch`,
    the target's device that is present. `threads` limits the CPU cores, `tuning` names a file from `ternq-iree tune`,
    and `kernel` forces a kernel family.

    `pack_weights`, "exact" or "int8", packs the dense matrices that the function closes over if they are exactly
    ternary or binary times scales, and multiplies by them in that precision.

    For artifacts, `target` and `arch` may be lists, `triple` names another system, and the examples' sizes may be
    names from `jax.export.symbolic_shape`.
    """
    if not callable(fn):
        raise TernqError(f"compile needs a function, got {type(fn).__name__}")
    check_threads(threads)
    if pack_weights not in (None, "exact", "int8"):
        raise TernqError(f"pack_weights must be 'exact', 'int8' or None, got {pack_weights!r}")
    devices = targets.resolve(target, arch, triple)
    several = devices if len(devices) > 1 else ()
    options = Options(detect.first_able(several) or devices[0], tuning_with(tuning), kernel)
    static, donated = _positions(static_argnums, "static_argnums"), _positions(donate_argnums, "donate_argnums")
    compiled = Compiled(fn, options, threads, static, donated, several, pack_weights)
    if examples:
        specialization, *_ = compiled._specialize(examples, {})
        for device in several:
            specialization.built_for(device)
    return compiled


class _Specialization:
    """It can be used once `finish` has been called."""

    def __init__(self, traced: tracing.Traced, arguments: tuple[Spec, ...], names: tuple[str, ...], options: Options):
        present = [position for position, spec in enumerate(arguments) if not spec.is_empty]
        self.options = dataclasses.replace(
            options,
            donated=tuple(present.index(position) for position in options.donated if position in present),
            symbols=Signature(arguments, (), (), ()).symbols,
        )
        self.traced, self._arguments, self._built = traced, arguments, dict[Device, cache.Built]()
        self.is_symbolic = Signature(arguments, (), (), ()).is_symbolic
        self.argument_names = names

    def finish(self, build: Callable[[], cache.Built], threads: int | None) -> None:
        traced, options = self.traced, self.options
        self._built[options.device] = build()
        self.built, self.signature = self.built_for(options.device)
        threads = 1 if traced.is_small else threads
        recompile = functools.partial(_module_for, traced, options)
        self.program = program_for(
            self.built.vmfb, self.signature, traced.parameters, options.device, threads, recompile=recompile
        )

    def built_for(self, device: Device) -> tuple[cache.Built, Signature]:
        if device not in self._built:
            options = dataclasses.replace(self.options, device=device)
            self._built[device] = cache.built(self.traced.program, self.traced.located, options)
        built = self._built[device]
        return built, Signature(self._arguments, self.traced.results, self.options.donated, built.updates)

    def sized_for(self, leaves: list[Any]) -> list[Spec]:
        """Empty unless it takes these arguments."""
        try:
            return self.signature.sized_for(leaves)
        except TernqError:
            return []


class Compiled:
    """What `compile` returns. `explain`, `ir` and `save` take the shapes that were last compiled or called."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        threads: int | None = None,
        static: tuple[int, ...] = (),
        donated: tuple[int, ...] = (),
        saved_for: tuple[Device, ...] = (),
        pack_weights: str | None = None,
    ):
        self._saved_for = saved_for  # only where an artifact is to hold several devices, in order of preference
        self._symbolic: dict[tuple[Any, ...], _Specialization] = {}
        self._function, self._options, self._threads = function, options, threads
        self._static, self._donated, self._pack_weights = static, donated, pack_weights
        self._specializations: dict[tuple[Any, ...], _Specialization] = {}
        self._latest: _Specialization | None = None

    @property
    def target(self) -> str:
        return self._options.device.target

    @property
    def arch(self) -> str:
        return self._options.device.arch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        specialization, leaves, specs = self._specialize(args, kwargs)
        return specialization.traced.result_tree.unflatten(specialization.program(leaves, specs))

    def device_put(self, value: Any) -> Any:
        """A pytree of arrays, copied to this function's device."""
        backend = backend_for(self.target)

        def placed(leaf: Any) -> Any:
            if (integers := random_keys.integers_of(leaf)) is None:
                return put(backend, leaf, _canonical_dtype(leaf))
            return random_keys.on_device(placed(integers), random_keys.generator_of(leaf))

        return jax.tree.map(placed, value)

    def check(self, *args: Any, **kwargs: Any) -> Any:
        """Call it, and `jax.jit` of the same function on the CPU. Gives the results' pytree, each leaf its relative
        error. Donated arguments stay usable."""
        return checking.errors_against_jit(self, self._function, self._static, args, kwargs)

    def explain(self) -> Explanation:
        """Each op on weights with its kernel, its tiling and the reason, every dispatch with its ops, and what
        `pack_weights` made of each dense matmul."""
        latest = self._described("explain")
        steps = latest.built.steps
        return Explanation.of(steps, steps.dispatches, latest.traced.matrices, steps.chains)

    def ir(self, stage: str = "ternq") -> str:
        """The IR after a stage: stablehlo, ternq, tiled, kernels, fusions, input, flow, stream, hal or vm."""
        from ternq_iree.compiler import build

        latest = self._described("ir")
        return build.text_at(latest.traced.located, latest.options, stage)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an artifact: a folder for `ternq_iree.runtime.load_artifact`, or for IREE's own tools."""
        from ternq_iree.frontend.saving import save

        save(path, self)

    def _program(self, *args: Any) -> tuple[Program, list[Any]]:
        """For benchmarks: the program for these arguments, and the flat arguments that it takes."""
        specialization, leaves, _ = self._specialize(args, {})
        return specialization.program, leaves

    def _described(self, method: str) -> _Specialization:
        if self._latest is None:
            raise TernqError(f"{method}() needs shapes; call the function first, or give compile example arguments")
        return self._latest

    def _specialize(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Specialization, list[Any], Sequence[Spec]]:
        """With the flat arguments, and their sizes if a symbolic specialization had to be tried on them."""
        statics = _pick(self._static, args, "static_argnums") if self._static else {}
        if statics:
            args = tuple(None if position in statics else argument for position, argument in enumerate(args))
        leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
        key_types = []
        for position, leaf in enumerate(leaves):
            if type(leaf) is not DeviceArray and (integers := random_keys.integers_of(leaf)) is not None:
                leaves[position] = integers
                key_types.append((position, leaf.dtype))
        kinds = [leaf._spec if type(leaf) is DeviceArray else _kind_of(leaf) for leaf in leaves]
        structure = tree, *key_types, *[(type(value), value) for value in statics.values()]
        key = *structure, *kinds
        try:
            found = self._specializations.get(key)
        except TypeError:
            raise TernqError(f"static arguments must be hashable, got {list(statics.values())!r}") from None
        specs: Sequence[Spec] = ()
        if found is None:
            found = self._symbolic.get(structure)
            specs = found.sized_for(leaves) if found else ()
            if found is None or not specs:
                found = self._compile(args, kwargs, statics)
            if found.is_symbolic:
                self._symbolic[structure] = found
            else:
                found = self._specializations.setdefault(key, found)
        self._latest = found
        return found, leaves, specs

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any], statics: dict[int, Any]) -> _Specialization:
        tree: Any
        args, kwargs = random_keys.unwrapped((args, kwargs))
        leaves, tree = jax.tree_util.tree_flatten((args, kwargs))

        def call_flat(function: Callable[..., Any], *values: Any) -> Any:
            dynamic, keywords = random_keys.wrapped(tree.unflatten(values))
            arguments = (statics.get(position, argument) for position, argument in enumerate(dynamic))
            return random_keys.unwrapped(function(*arguments, **keywords))

        donated = _pick(self._donated, args, "donate_argnums")
        if donated.keys() & statics.keys():
            raise TernqError(
                f"an argument cannot be both static and donated, got {sorted(donated.keys() & statics.keys())}"
            )
        owners = [position for position, argument in enumerate(args) for _ in jax.tree.leaves(argument)]
        options = dataclasses.replace(self._options, donated=tuple(i for i, o in enumerate(owners) if o in donated))
        abstract = [
            jax.ShapeDtypeStruct(np.shape(leaf), _canonical_dtype(leaf), weak_type=type(leaf) in (int, float))
            for leaf in leaves
        ]
        _check_symbols([size for argument in abstract for size in argument.shape])
        specs = tuple(tracing.spec_of(argument.shape, argument.dtype) for argument in abstract)
        traced = self._trace(call_flat, tree, abstract)
        if any(spec.is_empty for spec in traced.results) and Signature(specs, (), (), ()).is_symbolic:
            raise TernqError("a function with symbolic sizes cannot return an empty array; leave that result out")
        if self._pack_weights:
            traced = _packed(traced, self._pack_weights, options)
        made = _Specialization(traced, specs, _argument_names(self._function, args, kwargs), options)
        build = cache.prepared(traced.program, traced.located, made.options)
        self._schedule(functools.partial(made.finish, build, self._threads))
        return made

    def _trace(self, call_flat: Callable[..., Any], tree: Any, arguments: list[Any]) -> tracing.Traced:
        """`call_flat` calls a function with flat arguments, in the structure `tree`."""
        return tracing.trace(functools.partial(call_flat, self._function), arguments)

    def _schedule(self, finish: Callable[[], None]) -> None:
        finish()


def _packed(traced: tracing.Traced, precision: str, options: Options) -> tracing.Traced:
    from ternq_iree.compiler import packing  # a hit in the cache otherwise needs no compiler

    located, program, parameters, matrices = packing.packed_text(traced.located, traced.parameters, precision, options)
    return dataclasses.replace(traced, located=located, program=program, parameters=parameters, matrices=matrices)


def _argument_names(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, ...]:
    """For each flat argument, its parameter and its path there, as `params['bias']`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # as for some builtins
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    rest = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), "args")
    names += [f"{rest}[{position}]" for position in range(len(args))]
    named = [*zip(names, args, strict=False), *sorted(kwargs.items())]
    return tuple(
        name + jax.tree_util.keystr(path) for name, tree in named for path, _ in jax.tree.leaves_with_path(tree)
    )


def _module_for(traced: tracing.Traced, options: Options, device: Device) -> bytes:
    return cache.built(traced.program, traced.located, dataclasses.replace(options, device=device)).vmfb


def _check_symbols(sizes: list[Any]) -> None:
    """The runtime has no JAX to solve for a symbol, or to check a constraint."""
    for size in filter(jax.export.is_symbolic_dim, sizes):
        if not str(size).isidentifier() or size.scope._explicit_constraints:
            raise TernqError(f"an argument's symbolic size must be a plain name with no constraints, got {size}")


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
