"""Matrix products. BLAS first repacks its operands, which small ones do not repay."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from samedevice.accelerate.kernels.compiling import counting, vectorised

# A tile's sums stay in registers: eight of AVX2's, or sixteen of NEON's.
ROWS, COLUMNS = 4, 16
# So few rows or outputs do not repay a transpose.
FEW = 4
# A larger right operand outgrows the first-level cache. Tiles exist only as machine code.
MOST_TILED = 0 if numba.config.DISABLE_JIT else 128 * 128


@vectorised
def multiply(a: ndarray, b: ndarray, product: ndarray) -> None:
    """product = a @ b, in float32. Only `a` may be a transposed view."""
    columns = b.shape[1]
    if columns < COLUMNS or b.size > MOST_TILED:
        multiply_in_blas(a, b, product)
        return
    for j in range(0, columns, COLUMNS):
        for i in range(0, len(a), ROWS):
            _tile(a, b, product, i, min(j, columns - COLUMNS))  # the last may overlap


@vectorised
def multiply_transposed(a: ndarray, b: ndarray, product: ndarray, spare: ndarray) -> None:
    """product = a @ b.T, as in a linear layer. `spare` holds MOST_TILED numbers."""
    columns, depth = b.shape
    if b.size > MOST_TILED:
        multiply_in_blas(a, b.T, product)
    elif min(len(a), columns) <= FEW:
        for i in range(len(a)):
            for j in range(columns):
                total = np.float32(0)
                for k in range(depth):
                    total += a[i, k] * b[j, k]
                product[i, j] = total
    else:
        transposed = spare[: b.size].reshape(depth, columns)
        for j in range(columns):
            for k in range(depth):
                transposed[k, j] = b[j, k]
        multiply(a, transposed, product)


@counting
def multiply_in_blas(a: ndarray, b: ndarray, product: ndarray) -> None:
    np.dot(a, b, product)


@intrinsic
def _tile(_: Any, a: Any, b: Any, product: Any, top: Any, left: Any) -> Any:
    """Write one tile of the product, in vectors, for which numba has no words of its own.

    Rows past the end of `a` repeat its last one.
    """
    vector = ir.VectorType(ir.FloatType(), COLUMNS)
    first_lane = ir.VectorType(ir.IntType(32), COLUMNS)(None)

    def generate(context: Any, code: Any, signature: Any, arguments: Any) -> None:
        *arrays, top, left = arguments
        a, b, product = zip(signature.args, arrays, strict=False)

        def fields(array: Any) -> Any:
            return context.make_array(array[0])(context, code, array[1])

        def at(array: Any, row: Any, column: Any, kind: Any) -> Any:
            place = cgutils.get_item_pointer(context, code, array[0], fields(array), [row, column])
            return code.bitcast(place, kind.as_pointer())

        height, depth = cgutils.unpack_tuple(code, fields(a).shape)
        last = code.sub(height, top.type(1))
        rows = [code.add(top, top.type(offset)) for offset in range(ROWS)]
        rows = [code.select(code.icmp_signed("<", row, last), row, last) for row in rows]
        sums = [cgutils.alloca_once_value(code, vector(None)) for _ in rows]
        with cgutils.for_range(code, depth) as k:
            terms = code.load(at(b, k.index, left, vector), align=4)
            for row, total in zip(rows, sums, strict=True):
                factor = code.load(at(a, row, k.index, vector.element))
                factors = code.insert_element(vector(None), factor, top.type(0))
                factors = code.shuffle_vector(factors, factors, first_lane)
                scaled = code.fmul(factors, terms, flags=["contract"])
                code.store(code.fadd(code.load(total), scaled, flags=["contract"]), total)
        for row, total in zip(rows, sums, strict=True):
            code.store(code.load(total), at(product, row, left, vector), align=4)

    return numba.void(a, b, product, numba.intp, numba.intp), generate
