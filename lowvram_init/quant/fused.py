"""Quantize rows on the CPU in two passes over the cache, where torch needs seven.

The loop is LLVM IR, compiled in the process by llvmlite in a few hundredths of a second: no compiler is needed, and
numba takes longer to start than a small model takes to load. It gives the bits of `Format.quantize`.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence

import torch

from lowvram_init.errors import first_line
from lowvram_init.system.log import logger

SMALLEST_SCALE = 1e-30  # under a row of zeros; its reciprocal is still finite
LANES = 32  # a row's length must be a multiple of this
# Addresses of the rows, the codes and the scales, then the number of rows and their length. False for NaN or infinity.
Quantizer = Callable[[int, int, int, int, int], bool]

_I32, _F32 = f"<{LANES} x i32>", f"<{LANES} x float>"


def _ints(value: int) -> str:
    return "<" + ", ".join([f"i32 {value}"] * LANES) + ">"


def _float(value: float) -> str:
    (rounded,) = struct.unpack("f", struct.pack("f", value))
    return "0x" + struct.pack(">d", rounded).hex()


def _floats(value: float) -> str:
    return "<" + ", ".join([f"float {_float(value)}"] * LANES) + ">"


def _load(dtype: torch.dtype, name: str, index: str) -> str:
    """Set `name` to the float32 bits of the elements at `index`."""
    element = {torch.bfloat16: "i16", torch.float32: "i32"}[dtype]
    stored = f"<{LANES} x {element}>"
    text = f"""
      {name}.at = getelementptr {element}, ptr %rows, i64 {index}
      {name}.raw = load {stored}, ptr {name}.at, align 1"""
    if dtype == torch.float32:
        return f"{text}\n{name} = bitcast {_I32} {name}.raw to {_I32}"
    return f"{text}\n{name}.low = zext {stored} {name}.raw to {_I32}\n{name} = shl {_I32} {name}.low, {_ints(16)}"


# Adding 1.5 * 2^23 rounds to even, and leaves the integer in the low bits.
_ENCODE_INT8 = f"""
  %value = bitcast {_I32} %bits to {_F32}
  %steps = fmul {_F32} %value, %inverses
  %shifted = fadd {_F32} %steps, {_floats(1.5 * 2**23)}
  %whole = bitcast {_F32} %shifted to {_I32}
  %code = call {_I32} @llvm.umin.v{LANES}i32({_I32} %whole, {_I32} {_ints(0x4B400000 + 127)})"""

# From 2^-6 up: round the mantissa to 3 bits, to even, and rebias. Below: adding 2^14 counts steps of 2^-9.
_ENCODE_FP8 = f"""
  %size.bits = and {_I32} %bits, {_ints(0x7FFFFFFF)}
  %size = bitcast {_I32} %size.bits to {_F32}
  %steps = fdiv {_F32} %size, %divisors
  %steps.bits = bitcast {_F32} %steps to {_I32}
  %kept = lshr {_I32} %steps.bits, {_ints(20)}
  %odd = and {_I32} %kept, {_ints(1)}
  %rebiased = add {_I32} %steps.bits, {_ints(0x7FFFF - (120 << 23))}
  %rounded = add {_I32} %rebiased, %odd
  %normal = lshr {_I32} %rounded, {_ints(20)}
  %shifted = fadd {_F32} %steps, {_floats(2**14)}
  %subnormal = bitcast {_F32} %shifted to {_I32}
  %small = icmp ult {_I32} %steps.bits, {_ints(121 << 23)}
  %unsigned = select <{LANES} x i1> %small, {_I32} %subnormal, {_I32} %normal
  %top = lshr {_I32} %bits, {_ints(24)}
  %sign = and {_I32} %top, {_ints(0x80)}
  %code = or {_I32} %unsigned, %sign"""


def _program(codes: torch.dtype, limit: float, dtype: torch.dtype) -> str:
    # Magnitudes order as their bits do, with infinity and NaN on top, so those reach the scale.
    return f"""
declare {_I32} @llvm.umax.v{LANES}i32({_I32}, {_I32})
declare {_I32} @llvm.umin.v{LANES}i32({_I32}, {_I32})
declare i32 @llvm.umax.i32(i32, i32)
declare i32 @llvm.vector.reduce.umax.v{LANES}i32({_I32})

define zeroext i1 @quantize(ptr noalias %rows, ptr noalias %codes, ptr noalias %scales, i64 %count, i64 %length) {{
entry:
  br label %row
row:
  %r = phi i64 [0, %entry], [%r.next, %row.done]
  %worst = phi i32 [0, %entry], [%worst.next, %row.done]
  %start = mul i64 %r, %length
  %end = add i64 %start, %length
  br label %scan
scan:
  %i = phi i64 [%start, %row], [%i.next, %scan]
  %most = phi {_I32} [zeroinitializer, %row], [%most.next, %scan]
  {_load(dtype, "%seen", "%i")}
  %magnitude = and {_I32} %seen, {_ints(0x7FFFFFFF)}
  %most.next = call {_I32} @llvm.umax.v{LANES}i32({_I32} %most, {_I32} %magnitude)
  %i.next = add i64 %i, {LANES}
  %scanning = icmp ult i64 %i.next, %end
  br i1 %scanning, label %scan, label %scale
scale:
  %largest.bits = call i32 @llvm.vector.reduce.umax.v{LANES}i32({_I32} %most.next)
  %worst.next = call i32 @llvm.umax.i32(i32 %worst, i32 %largest.bits)
  %largest = bitcast i32 %largest.bits to float
  %exact = fdiv float %largest, {_float(limit)}
  %tiny = fcmp olt float %exact, {_float(SMALLEST_SCALE)}
  %step = select i1 %tiny, float {_float(SMALLEST_SCALE)}, float %exact
  %step.at = getelementptr float, ptr %scales, i64 %r
  store float %step, ptr %step.at, align 4
  %divisor = insertelement {_F32} undef, float %step, i32 0
  %divisors = shufflevector {_F32} %divisor, {_F32} undef, {_I32} zeroinitializer
  %inverses = fdiv {_F32} {_floats(1)}, %divisors
  br label %encode
encode:
  %j = phi i64 [%start, %scale], [%j.next, %encode]
  {_load(dtype, "%bits", "%j")}
  {_ENCODE_INT8 if codes == torch.int8 else _ENCODE_FP8}
  %bytes = trunc {_I32} %code to <{LANES} x i8>
  %bytes.at = getelementptr i8, ptr %codes, i64 %j
  store <{LANES} x i8> %bytes, ptr %bytes.at, align 1
  %j.next = add i64 %j, {LANES}
  %encoding = icmp ult i64 %j.next, %end
  br i1 %encoding, label %encode, label %row.done
row.done:
  %r.next = add i64 %r, 1
  %more = icmp ult i64 %r.next, %count
  br i1 %more, label %row, label %exit
exit:
  %finite = icmp ult i32 %worst.next, {0x7F800000}
  ret i1 %finite
}}"""


def _compile(codes: torch.dtype, limit: float, dtype: torch.dtype) -> Quantizer:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=2, jit=True
    )
    module = llvm.parse_assembly(_program(codes, limit, dtype))
    module.verify()
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_int64)
    function = signature(engine.get_function_address("quantize"))
    vars(function)["engine"] = engine  # it owns the machine code
    return function


def quantizer(
    codes: torch.dtype, limit: float, dtype: torch.dtype, oracle: Callable[[torch.Tensor], Sequence[torch.Tensor]]
) -> Quantizer | None:
    """The loop for rows of `dtype`. None where there is none, or it disagrees with `oracle` on this machine."""
    if dtype not in (torch.bfloat16, torch.float32):
        return None
    rows = torch.linspace(-1.3, 1.7, 8 * LANES, dtype=torch.float32, device="cpu").pow(5).to(dtype).view(2, -1)
    expected = oracle(rows)
    made, scales = (torch.empty_like(tensor) for tensor in expected)
    try:
        function = _compile(codes, limit, dtype)
    except (ImportError, OSError, RuntimeError) as error:
        logger.info("Quantizing with torch alone, which is slower: %s", first_line(error))
        return None
    function(rows.data_ptr(), made.data_ptr(), scales.data_ptr(), *rows.shape)
    return function if torch.equal(made, expected[0]) and torch.equal(scales, expected[1]) else None
