"""What the loops are written with: decorators that compile them, and SIMD blocks of sums.

Numba's own vectoriser keeps sums in memory, and avoids 512-bit registers. A *block* is a few rows
of LLVM's vectors, which the compiler maps to the registers that the processor has. These
intrinsics work on blocks, and only within a compiled loop:

    zeros(rows, width)                  a block of zeros
    load(like, array, at, step)         a block of the shape of `like`, from memory
    store(block, array, at, step)       writes a block to memory
    add_products(block, numbers, at, step, vectors, start, pitch)
                                        block[i] + numbers[row i] * vectors[row i]
    pool                                2x2 max-pooling of four rows

Arrays are float32 and contiguous, and are indexed as if they were flat. Row i lies at
`at + i * step`, or at `at + step[i]` if `step` is a tuple.

Numba notices only changes to a loop's own file. After editing this one, delete the `.nbi` files.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import torch
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

from task.common import Tensor

F = TypeVar("F", bound=Callable[..., object])

# Numba keeps a separate cache for each set of these same processor features.
_IS_WIDE = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
LANES = 16 if _IS_WIDE else 8
"""The float32 numbers in one vector register."""
PAIR = 2 * LANES
WIDEST = PAIR if _IS_WIDE else LANES
"""The most columns with which eight rows still fit in the registers."""
NO_WINNER = 4
"""The winner of an output that ReLU has set to zero."""


def compiled(function: F) -> F:
    """Compile a loop. It may use fused multiply-adds, but keeps NaNs and the order of sums."""
    return _compile(function, {"contract"})


def compiled_with_any_sum_order(function: F) -> F:
    """Compile a loop whose sums may be reordered, so that its dot products vectorise."""
    return _compile(function, {"contract", "reassoc"})


def inlined(function: F) -> F:
    """Compile a part of other loops, which cache its machine code with their own."""
    return _compile(function, {"contract"}, cache=False)


def compiled_for(*constants: int) -> Callable[[F], F]:
    """Compile a closure under a name with its `constants`, which keeps its variants apart."""

    def named(function: F) -> F:
        function.__qualname__ += "".join(f"_{constant}" for constant in constants)
        return compiled(function)

    return named


def _compile(function: F, fastmath: set[str], *, cache: bool = True) -> F:
    options = {"fastmath": fastmath, "error_model": "numpy", "forceinline": True}
    try:
        return cast(F, numba.njit(cache=cache, **options)(function))
    except RuntimeError:  # There is no folder to keep the machine code in.
        return cast(F, numba.njit(**options)(function))


def empty(*shape: int) -> Tensor:
    """Return an uninitialised float32 array, aligned so that no vector spans two cache lines."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()


def cleared(*shape: int) -> Tensor:
    """Return an aligned float32 array of zeros."""
    array = empty(*shape)
    array.fill(0)
    return array


class _Block(types.Type):  # type: ignore[misc]
    """Numba's type of a block."""

    def __init__(self, rows: int, width: int) -> None:
        self.rows, self.vector = rows, ir.VectorType(ir.FloatType(), width)
        super().__init__(f"Block{rows}x{width}")


@register_model(_Block)
class _BlockModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, block: _Block) -> None:
        super().__init__(manager, block, ir.ArrayType(block.vector, block.rows))


class _Call:
    """Emits the LLVM code for one call of an intrinsic, whose first argument is a block."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder = context, builder
        self.kinds, self.values, self.vector = signature.args, values, signature.args[0].vector
        self.rows = cgutils.unpack_tuple(builder, values[0], self.kinds[0].rows)

    def pointer(self, first: int, row: int, kind: Any) -> Any:
        """Point into the array that is argument `first`, which `at` and `step` follow."""
        context, builder, index = self.context, self.builder, cgutils.intp_t
        array, at, step = self.values[first : first + 3]
        array = context.make_array(self.kinds[first])(context, builder, array)
        is_tuple = isinstance(self.kinds[first + 2], types.BaseTuple)
        offset = builder.extract_value(step, row) if is_tuple else builder.mul(step, index(row))
        at = builder.add(at, offset)
        if context.enable_boundscheck:
            for end in (at, builder.add(at, index(getattr(kind, "count", 1) - 1))):
                cgutils.do_boundscheck(context, builder, end, array.nitems)
        return builder.bitcast(builder.gep(array.data, [at]), kind.as_pointer())

    def load(self, first: int, row: int, kind: Any) -> Any:
        return self.builder.load(self.pointer(first, row, kind), align=4, typ=kind)

    def store(self, first: int, row: int, vector: Any) -> None:
        self.builder.store(vector, self.pointer(first, row, self.vector), align=4)

    def spread(self, number: Any) -> Any:
        first = self.builder.insert_element(self.filled(0), number, cgutils.int32_t(0))
        everywhere = ir.VectorType(cgutils.int32_t, self.vector.count)(None)
        return self.builder.shuffle_vector(first, first, everywhere)

    def filled(self, number: float) -> Any:
        return self.vector([float(number)] * self.vector.count)


def _operation(write: Callable[[_Call], list[Any]], *kinds: Any) -> Any:
    """Return the signature and the code of an operation, or `None` for the wrong arrays."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.pack_array(builder, write(_Call(context, builder, signature, values)))

    arrays = {(kind.dtype, kind.layout) for kind in kinds if isinstance(kind, types.Array)}
    return (kinds[0](*kinds), generate) if arrays == {(types.float32, "C")} else None


def _zeros(_: Any, rows: Any, width: Any) -> Any:
    block = _Block(rows.literal_value, width.literal_value)
    return block(rows, width), lambda context, *_: context.get_constant_null(block)


def _load(_: Any, like: Any, array: Any, at: Any, step: Any) -> Any:
    def write(call: _Call) -> list[Any]:
        return [call.load(1, row, call.vector) for row in range(like.rows)]

    return _operation(write, like, array, at, step)


def _store(_: Any, block: Any, array: Any, at: Any, step: Any) -> Any:
    def write(call: _Call) -> list[Any]:
        for row, vector in enumerate(call.rows):
            call.store(1, row, vector)
        return list(call.rows)

    return _operation(write, block, array, at, step)


def _add_products(
    _: Any, block: Any, numbers: Any, at: Any, step: Any, vectors: Any, start: Any, pitch: Any
) -> Any:
    """Return the block with each row's number times its vector added. A step of 0 shares one."""

    def write(call: _Call) -> list[Any]:
        builder, sums = call.builder, []
        for row, vector in enumerate(call.rows):
            number = call.spread(call.load(1, row, ir.FloatType()))
            product = builder.fmul(number, call.load(4, row, call.vector), flags=["contract"])
            sums.append(builder.fadd(vector, product, flags=["contract"]))
        return sums

    return _operation(write, block, numbers, at, step, vectors, start, pitch)


def _pool(_: Any, corners: Any, outputs: Any, at: Any, apart: Any, floor: Any) -> Any:
    """Store the largest of four rows and `floor` at `at`, and `apart` from that, which row won."""

    def write(call: _Call) -> list[Any]:
        builder, winner = call.builder, call.filled(NO_WINNER)
        best = call.spread(call.context.cast(builder, call.values[4], floor, types.float32))
        for corner, vector in enumerate(call.rows):
            # As in torch, a NaN wins and is never beaten by a number.
            is_nan = builder.fcmp_unordered("uno", vector, vector)
            wins = builder.or_(builder.fcmp_ordered(">", vector, best), is_nan)
            best = builder.select(wins, vector, best)
            winner = builder.select(wins, call.filled(corner), winner)
        call.store(1, 0, best)
        call.store(1, 1, winner)
        return list(call.rows)

    return _operation(write, corners, outputs, at, apart, floor)


zeros = intrinsic(prefer_literal=True)(_zeros)
load, store, add_products, pool = map(intrinsic, (_load, _store, _add_products, _pool))
