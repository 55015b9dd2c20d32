"""What CUDA C++ and OpenCL C spell differently. After its prelude, each reads the same text for a function's body.

A half is its 16 bits. Global memory is made of cells, which under the macro MISALIGNED may lie at any address.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from supple import dtypes
from supple.runtime.devices.code import MISALIGNED

VECTOR_BYTES = 16


def value_type(dtype: str) -> str:
    return "bool" if dtype == "bool" else memory_type(dtype)


def memory_type(dtype: str) -> str:
    letter = "i" if dtypes.is_signed(dtype) else "f" if dtype in ("float32", "float64") else "u"
    return f"{letter}{dtypes.BITS[dtype]}"


@dataclass(frozen=True)
class Dialect:
    """`function` is formatted with the `threads` of a block, and the next two with a pointer's `name` and `type`."""

    name: str
    prelude: str
    function: str
    pointer_parameter: str
    pointer_address: str
    converts_float16: bool
    has_warps: bool  # and with them tensor cores, vectors and asynchronous copies


_CELLS = " ".join(f"CELL({name})" for name in ("i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f32"))

_COMMON = f"""
{_CELLS}
#define minimum(a, b) ((a) < (b) ? (a) : (b))
#define maximum(a, b) ((a) < (b) ? (b) : (a))
HELPER i64 floor_divide(i64 a, i64 b) {{
  return b == 0 ? 0 : b == -1 ? (i64)(0 - (u64)a) : a / b - (a % b != 0 && (a < 0) != (b < 0));
}}
HELPER i64 floor_modulo(i64 a, i64 b) {{ return b == 0 ? 0 : (i64)((u64)a - (u64)floor_divide(a, b) * (u64)b); }}
HELPER void fail(GLOBAL u8* status, u32 check, i64 first, i64 second) {{
  if (compare_and_swap((GLOBAL u32*)status, 0u, check) == 0) {{
    ((GLOBAL i64*)status)[1] = first;
    ((GLOBAL i64*)status)[2] = second;
  }}
}}
"""

_WORDS = "f32* c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1"


def _multiply(shape: str, types: str, first: int, sums: int, left: Sequence[int], right: Sequence[int]) -> str:
    """One `mma`, on some of the sums and of the words of the operands."""
    numbers = itertools.count()
    c, a, b = ("{" + ", ".join(f"%{next(numbers)}" for _ in x) + "}" for x in (range(sums), left, right))
    outputs = ", ".join(f'"+{"f" if types[0] == "f" else "r"}"(c[{first + at}])' for at in range(sums))
    inputs = ", ".join(f'"r"({side}{at})' for side, words in (("a", left), ("b", right)) for at in words)
    return f'  asm volatile("mma.sync.aligned.{shape}.row.col.{types} {c}, {a}, {b}, {c};" : {outputs} : {inputs});\n'


def _tile_product(left: str, right: str) -> str:
    """Turing has only smaller products, and none of bfloat16."""
    kinds = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8"}
    is_half = dtypes.is_half(left)
    types = "{0}.{1}.{2}.{0}".format("f32" if is_half else "s32", kinds[left], kinds[right])
    whole = _multiply("m16n8k16" if is_half else "m16n8k32", types, 0, 4, range(4), range(2))
    if is_half:
        parts = [_multiply("m16n8k8", types, 0, 4, (2 * k, 2 * k + 1), (k,)) for k in range(2)]
    else:
        parts = [_multiply("m8n8k16", types, 2 * i, 2, (2 * k + i,), (k,)) for k in range(2) for i in range(2)]
    head = f"HELPER void tile_product_{left}_{right}({_WORDS if is_half else _WORDS.replace('f32', 'i32')})"
    return f"{head} {{\n#if __CUDA_ARCH__ >= 800\n{whole}#else\n{''.join(parts)}#endif\n}}\n"


def _tile_load(name: str, option: str) -> str:
    return f"""HELPER void {name}(void* to, const void* row) {{
  uint4 x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4{option}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"((u32)__cvta_generic_to_shared(row)) : "memory");
  put(to, x);
}}
"""


_TYPES = [("float16",) * 2, ("bfloat16",) * 2, *itertools.product(("int8", "uint8"), repeat=2)]
_WARPS = f"""
template <class T> HELPER T get(const void* local) {{ T x; memcpy(&x, local, sizeof x); return x; }}
template <class T> HELPER void put(void* local, T x) {{ memcpy(local, &x, sizeof x); }}
HELPER u32 word_of(u16 a, u16 b) {{ u32 y; asm("mov.b32 %0, {{%1, %2}};" : "=r"(y) : "h"(a), "h"(b)); return y; }}
HELPER u32 word_of(u8 a, u8 b, u8 c, u8 d) {{ return a | b << 8 | c << 16 | (u32)d << 24; }}
// Written as an assignment, a vector of which some lanes are known would be stored in pieces, which share banks.
HELPER void put_shared(void* shared, uint4 x) {{
  asm volatile("st.shared.v4.b32 [%0], {{%1, %2, %3, %4}};"
               :: "r"((u32)__cvta_generic_to_shared(shared)), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}}
template <class T> HELPER void put_shared(void* shared, T x) {{ *(T*)shared = x; }}
#define exchange(x, distance) __shfl_xor_sync(~0u, x, distance)
#if __CUDA_ARCH__ >= 800 && !defined({MISALIGNED})
HELPER void copy_ahead(void* shared, const void* global, bool is_inside) {{
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"((u32)__cvta_generic_to_shared(shared)), "l"(__cvta_generic_to_global(global)), "r"(16 * is_inside)
               : "memory");
}}
#define WAIT_FOR_COPIES(behind) asm volatile("cp.async.commit_group; cp.async.wait_group " #behind ";" ::: "memory")
#else
HELPER void copy_ahead(void* shared, const void* global, bool is_inside) {{
  put_shared(shared, is_inside ? (uint4)*(const uint4_cell*)global : uint4{{}});
}}
#define WAIT_FOR_COPIES(behind)
#endif
{_tile_load("tile_load", "")}{_tile_load("tile_load_transposed", ".trans")}\
{"".join(_tile_product(*pair) for pair in _TYPES)}"""

_CUDA = f"""\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
typedef float f32; typedef double f64;
#define HELPER static __device__ __forceinline__
#define GLOBAL
#define SHARED_ARRAY __shared__ __align__({VECTOR_BYTES})
#define BLOCK blockIdx.x
#define THREAD threadIdx.x
#define BARRIER __syncthreads()
#define compare_and_swap atomicCAS
#define as_f32 __uint_as_float
#define as_u32 __float_as_uint
#define as_f64(x) __longlong_as_double((i64)(x))
#define as_u64(x) (u64)__double_as_longlong(x)
#define to_i32(x) (i32)(x)
#define to_i64(x) (i64)(x)
#define to_u64(x) (u64)(x)
#ifdef {MISALIGNED}
template <class T> struct Cell {{
  u8 bytes[sizeof(T)];
  __device__ operator T() const {{ T value; memcpy(&value, bytes, sizeof(T)); return value; }}
  __device__ void operator=(T value) {{ memcpy(bytes, &value, sizeof(T)); }}
}};
#define CELL(T) typedef Cell<T> T##_cell;
#else
#define CELL(T) typedef T T##_cell;
#endif
CELL(f64) CELL(uint2) CELL(uint4)
HELPER f32 from_float16(u16 x) {{ f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }}
HELPER u16 to_float16(f32 x) {{ u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }}"""

_OPENCL = f"""\
#pragma OPENCL FP_CONTRACT OFF
typedef char i8; typedef short i16; typedef int i32; typedef long i64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64;
typedef float f32;
#define HELPER static inline
#define GLOBAL __global
#define SHARED_ARRAY __local __attribute__((aligned({VECTOR_BYTES})))
#define BLOCK get_group_id(0)
#define THREAD get_local_id(0)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define compare_and_swap atomic_cmpxchg
#define as_f32 as_float
#define as_u32 as_uint
#define as_f64 as_double
#define as_u64 as_ulong
#define to_i32 convert_int_sat
#define to_i64 convert_long_sat
#define to_u64 convert_ulong_sat
#ifdef {MISALIGNED}
#define CELL(T) typedef T __attribute__((aligned(1))) T##_cell;
#else
#define CELL(T) typedef T T##_cell;
#endif
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
CELL(f64)
#endif"""

DIALECTS = {
    "cuda": Dialect(
        name="CUDA",
        prelude=_CUDA + _COMMON + _WARPS,
        function='extern "C" __global__ void __launch_bounds__({threads}, 1)',
        pointer_parameter="{type}* {restrict}{name}",
        pointer_address="",
        converts_float16=True,
        has_warps=True,
    ),
    "opencl": Dialect(
        name="OpenCL",
        prelude=_OPENCL + _COMMON,
        function="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void",
        pointer_parameter="GLOBAL u8* {name}_buffer, i64 {name}_offset",
        pointer_address="GLOBAL {type}* {name} = (GLOBAL {type}*)({name}_buffer + {name}_offset);",
        converts_float16=False,
        has_warps=False,
    ),
}
