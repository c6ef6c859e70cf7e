"""One number of each path, with operators that add instructions to the code and follow XLA's rules."""

from __future__ import annotations

import contextlib
import operator
import struct
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from sdeprob.simulation.native.code import Code

BOOL = np.dtype(bool)
INDEX = np.dtype(np.int32)

Number: TypeAlias = "float | np.number"
Operand: TypeAlias = "Scalar | Number"

# Integer operations on constants are done here, so that a constant index stays one.
_FOLDED = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_NEUTRAL = {"add": 0, "mul": 1}  # the integer that leaves the other operand as it is
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Scalar:
    """A uniform or varying number. An operand that is a plain number takes the type of the other.

    Two scalars in one operation must already have one type, as in a jaxpr: nothing is promoted.

    Attributes:
        name: How the code refers to it.
        known: Its value, if that is known while compiling.
    """

    __slots__ = ("code", "dtype", "known", "name", "varies")
    __array_ufunc__ = None  # so that a NumPy number on the left defers to the operators here

    def __init__(self, code: Code, name: str, dtype: np.dtype, varies: bool, known: float | None = None):
        self.code = code
        self.name = name
        self.dtype = dtype
        self.varies = varies
        self.known = known

    @property
    def type(self) -> str:
        return self.code.type(self.dtype, self.varies)

    @property
    def typed(self) -> str:
        """Its type and its name, as an instruction lists an operand."""
        return f"{self.type} {self.name}"

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    def like(self, other: Operand) -> Scalar:
        """Returns a plain number as a constant of this scalar's type. A `Scalar` is not converted."""
        return other if isinstance(other, Scalar) else constant(self.code, other, self.dtype)

    def result(self, instruction: str, dtype: np.dtype | None = None) -> Scalar:
        """Returns the result of a pure instruction, which varies if this scalar does."""
        return Scalar(self.code, self.code.pure(instruction), self.dtype if dtype is None else dtype, self.varies)

    def in_all_lanes(self) -> Scalar:
        """Returns the scalar as a varying one, with a copy of it in each lane if it is uniform."""
        if self.varies:
            return self
        if self.known is not None:
            return Scalar(self.code, f"splat ({self.typed})", self.dtype, True)
        vector = self.code.type(self.dtype, True)
        first = self.code.pure(f"insertelement {vector} poison, {self.typed}, i32 0")
        shuffle = f"shufflevector {vector} {first}, {vector} poison, <{self.code.lanes} x i32> zeroinitializer"
        return Scalar(self.code, self.code.pure(shuffle), self.dtype, True)

    def in_any_lane(self) -> Scalar:
        """Returns, as a uniform scalar, whether this condition holds for any of the paths.

        The vector of Booleans is read as an integer with a bit for each lane, and that is compared with 0.
        """
        if not self.varies:
            return self
        mask = self.code.pure(f"bitcast {self.typed} to i{self.code.lanes}")
        return Scalar(self.code, self.code.pure(f"icmp ne i{self.code.lanes} {mask}, 0"), BOOL, False)

    def astype(self, dtype: DTypeLike) -> Scalar:
        """Returns the number converted to another type, as XLA converts it.

        A float becomes an integer by `_saturated`, and an integer that does not fit its new type wraps around.
        """
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.compare("ne", 0)
        if self.is_float and dtype.kind != "f":
            return self._saturated(dtype)
        if self.known is not None:
            return constant(self.code, np.array(self.known, self.dtype), dtype)
        # NumPy keeps a Boolean in a byte, but in LLVM it is one bit, so even `int8` is wider.
        is_wider = dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if self.is_float:
            return self._cast("fpext" if is_wider else "fptrunc", dtype)
        if dtype.kind == "f":
            return self._cast("sitofp" if self.dtype.kind == "i" else "uitofp", dtype)
        if is_wider:
            return self._cast("sext" if self.dtype.kind == "i" else "zext", dtype)
        # LLVM's integers have no sign, so between equal widths the `bitcast` changes nothing but `dtype`.
        return self._cast("trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast", dtype)

    def view(self, dtype: DTypeLike) -> Scalar:
        """Returns the same bits, read as another type of the same width."""
        return self._cast("bitcast", np.dtype(dtype))

    def compare(self, relation: str, other: Operand) -> Scalar:
        """`relation` is `eq`, `ne`, `lt`, `le`, `gt` or `ge`. With a NaN, only `ne` holds."""
        other = self.like(other)
        if self.known is not None and other.known is not None:
            return constant(self.code, _COMPARISONS[relation](self.known, other.known), BOOL)
        if self.is_float:
            # In LLVM an ordered comparison (`o`) fails for a NaN, and an unordered one (`u`) holds.
            instruction = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        elif relation in ("eq", "ne"):
            instruction = f"icmp {relation}"
        else:
            instruction = f"icmp {'s' if self.dtype.kind == 'i' else 'u'}{relation}"
        return self._instruction(instruction, other, BOOL)

    def is_nan(self) -> Scalar:
        return self.compare("ne", self)

    def __lt__(self, other: Operand) -> Scalar:
        return self.compare("lt", other)

    def __le__(self, other: Operand) -> Scalar:
        return self.compare("le", other)

    def __gt__(self, other: Operand) -> Scalar:
        return self.compare("gt", other)

    def __ge__(self, other: Operand) -> Scalar:
        return self.compare("ge", other)

    def __add__(self, other: Operand) -> Scalar:
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Scalar:
        return self._arithmetic("sub", other)

    def __rsub__(self, other: Number) -> Scalar:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Scalar:
        return self._arithmetic("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Scalar:
        """Integers are rounded towards zero, and a division of one by zero gives all ones."""
        other = self.like(other)
        if self.is_float:
            return self._instruction("fdiv", other)
        return where(other.compare("eq", 0), self.like(-1), self._integer_division("div", other))

    def __rtruediv__(self, other: Number) -> Scalar:
        return self.like(other) / self

    def __mod__(self, other: Operand) -> Scalar:
        """The remainder has the sign of the dividend. That of an integer and zero is the integer."""
        other = self.like(other)
        if self.is_float:
            return self._instruction("frem", other)
        return where(other.compare("eq", 0), self, self._integer_division("rem", other))

    def __neg__(self) -> Scalar:
        return self.result(f"fneg {self.typed}") if self.is_float else 0 - self

    def __abs__(self) -> Scalar:
        return intrinsic("fabs", self) if self.is_float else maximum(self, -self)

    def __and__(self, other: Operand) -> Scalar:
        return self._arithmetic("and", other)

    def __or__(self, other: Operand) -> Scalar:
        return self._arithmetic("or", other)

    def __xor__(self, other: Operand) -> Scalar:
        return self._arithmetic("xor", other)

    def __invert__(self) -> Scalar:
        return self ^ -1

    def __lshift__(self, places: Operand) -> Scalar:
        return self.shifted("shl", places)

    def __rshift__(self, places: Operand) -> Scalar:
        return self.shifted("ashr" if self.dtype.kind == "i" else "lshr", places)

    def shifted(self, instruction: str, places: Operand) -> Scalar:
        """A shift by the width or more, or by a negative amount, moves every bit out. LLVM leaves that undefined."""
        places = self.like(places)
        is_within = (places >= 0) & (places < self.bits)
        # For an arithmetic shift, one by `bits - 1` is already the answer: it leaves only copies of the sign.
        moved = self._instruction(instruction, where(is_within, places, self.bits - 1))
        return moved if instruction == "ashr" else where(is_within, moved, 0)

    def __bool__(self) -> bool:
        raise TypeError("A scalar has no value while the kernel is being written: use `where`.")

    def _arithmetic(self, name: str, other: Operand) -> Scalar:
        """Applies one of the operations in `_FOLDED`. Floats take only `add`, `sub` and `mul`.

        For integers it adds no instruction if both operands are known, or if one is neutral. A constant index then
        stays `known`, so that `tensors.clamped` can resolve it while compiling.
        """
        other = self.like(other)
        if self.is_float:
            # XLA too lets a product and a sum be fused, with one rounding.
            return self._instruction(f"f{name} contract", other)
        if self.known is not None and other.known is not None:
            return self.like(_FOLDED[name](self.known, other.known))
        if name in _NEUTRAL and self.known == _NEUTRAL[name]:
            return other
        if name in _NEUTRAL and other.known == _NEUTRAL[name]:
            return self
        return self._instruction(name, other)

    def _integer_division(self, name: str, divisor: Scalar) -> Scalar:
        """The processor traps on a divisor of 0, and on the least integer over -1. Both divide by 1 instead.

        For the least integer that gives XLA's result. For a divisor of 0 the callers replace the result.
        """
        is_signed = self.dtype.kind == "i"
        traps = divisor.compare("eq", 0)
        if is_signed and divisor.known in (None, -1):
            traps = traps | (self.compare("eq", np.iinfo(self.dtype).min) & divisor.compare("eq", -1))
        return self._instruction(("s" if is_signed else "u") + name, where(traps, 1, divisor))

    def _saturated(self, dtype: np.dtype) -> Scalar:
        """A float beyond the integer type's range gives the nearest end of it, and a NaN gives 0."""
        limits = np.iinfo(dtype)
        is_high = self >= float(limits.max + 1)
        is_low = self <= float(limits.min)
        # LLVM leaves the conversion of those undefined, so 0 is converted in their place.
        within = where(is_high | is_low | self.is_nan(), 0, self)
        rounded = within._cast("fptosi" if dtype.kind == "i" else "fptoui", dtype)
        return where(is_high, limits.max, where(is_low, limits.min, rounded))

    def _cast(self, instruction: str, dtype: np.dtype) -> Scalar:
        return self.result(f"{instruction} {self.typed} to {self.code.type(dtype, self.varies)}", dtype)

    def _instruction(self, instruction: str, other: Scalar, dtype: np.dtype | None = None) -> Scalar:
        """Returns the result of an instruction with two operands, which are first made both uniform or both varying."""
        left, right = alike(self, other)
        return left.result(f"{instruction} {left.typed}, {right.name}", dtype)


def constant(code: Code, value: Number | np.ndarray, dtype: np.dtype) -> Scalar:
    """Returns a number that is known while compiling. An integer out of the type's range wraps around."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            number = float(dtype.type(value))
        # LLVM writes both widths of float as the bits of a double.
        return Scalar(code, "0x" + struct.pack(">d", number).hex(), dtype, False, number)
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    whole = int(value) % 2**bits
    if dtype.kind == "i" and whole >= 2 ** (bits - 1):
        whole -= 2**bits
    return Scalar(code, str(whole), dtype, False, whole)


def alike(*scalars: Scalar) -> list[Scalar]:
    """Returns them all as vectors if any of them varies."""
    if any(scalar.varies for scalar in scalars):
        return [scalar.in_all_lanes() for scalar in scalars]
    return list(scalars)


def where(condition: Scalar, chosen: Operand, otherwise: Operand) -> Scalar:
    """Returns `chosen` where the condition holds. At least one choice must be a scalar, which gives the type."""
    model = chosen if isinstance(chosen, Scalar) else otherwise
    assert isinstance(model, Scalar)
    chosen = model.like(chosen)
    otherwise = model.like(otherwise)
    # No instruction is needed if the condition is known, or if both choices are the same value.
    if condition.known is not None or chosen.name == otherwise.name:
        return chosen if condition.known else otherwise
    condition, chosen, otherwise = alike(condition, chosen, otherwise)
    return chosen.result(f"select {condition.typed}, {chosen.typed}, {otherwise.typed}")


def maximum(first: Scalar, second: Operand) -> Scalar:
    """A NaN in either operand gives a NaN."""
    return _extreme("gt", first, first.like(second))


def minimum(first: Scalar, second: Operand) -> Scalar:
    """A NaN in either operand gives a NaN."""
    return _extreme("lt", first, first.like(second))


def clip(value: Scalar, low: Operand, high: Operand) -> Scalar:
    return minimum(maximum(value, low), high)


def _extreme(relation: str, first: Scalar, second: Scalar) -> Scalar:
    """Returns `second` if it has this relation to `first`, or is NaN, and otherwise `first`."""
    # A comparison with a NaN fails, so the first choice already passes on one in `first`.
    chosen = where(second.compare(relation, first), second, first)
    return where(second.is_nan(), second, chosen) if first.is_float else chosen


def intrinsic(name: str, *operands: Scalar) -> Scalar:
    """Calls one of LLVM's own functions, whose operands and result all have one type."""
    widened = alike(*operands)
    first = widened[0]
    arguments = [(operand.type, operand.name) for operand in widened]
    return first.result(first.code.call(f"llvm.{name}.{type_suffix(first)}", first.type, arguments))


def type_suffix(scalar: Scalar) -> str:
    """Returns the scalar's type as it is spelled in the names of LLVM's functions."""
    vector = f"v{scalar.code.lanes}" if scalar.varies else ""
    kind = "f" if scalar.is_float else "i"
    return f"{vector}{kind}{scalar.bits}"


class Variable:
    """A scalar that a loop or a branch may change.

    LLVM assigns each name only once, so this is a local in memory, which its optimiser turns back into registers.
    `varies` must be true if any value that is ever set varies, even if the initial one does not.
    """

    def __init__(self, initial: Scalar, varies: bool):
        self._model = initial.in_all_lanes() if varies else initial
        self._address = initial.code.local(self._model.type)
        self.set(initial)

    def get(self) -> Scalar:
        model = self._model
        name = model.code.impure(f"load {model.type}, ptr {self._address}")
        return Scalar(model.code, name, model.dtype, model.varies)

    def set(self, value: Scalar) -> None:
        value = value.in_all_lanes() if self._model.varies else value
        assert value.type == self._model.type
        value.code.statement(f"store {value.typed}, ptr {self._address}")


@contextlib.contextmanager
def counting(code: Code, count: int) -> Iterator[Scalar]:
    """The instructions within it run so many times. It gives the uniform count of the turns so far."""
    counter = Variable(constant(code, 0, INDEX), False)
    with code.loop() as continue_if:
        turn = counter.get()
        continue_if((turn < count).name)
        yield turn
        counter.set(turn + 1)


def lane_by_lane(function: Callable[..., Scalar], *operands: Scalar) -> Scalar:
    """Applies a function of uniform scalars to each lane in turn. It serves C's functions, which have no vector form.

    All the operands and the function's result must have one dtype. The function is called once, to write the body of a
    loop over the lanes.
    """
    widened = alike(*operands)
    first = widened[0]
    if not first.varies:
        return function(*operands)
    code = first.code
    results = Variable(first, True)
    with counting(code, code.lanes) as lane:
        names = [code.pure(f"extractelement {operand.typed}, {lane.typed}") for operand in widened]
        value = function(*(Scalar(code, name, first.dtype, False) for name in names))
        results.set(first.result(f"insertelement {results.get().typed}, {value.typed}, {lane.typed}"))
    return results.get()
