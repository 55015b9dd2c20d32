// PTX's instructions on single values, by chapter 9.7 of its manual.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "machine.h"

namespace {

using Table = std::map<std::string, Scalar>;

template <class T> T as(u64 bits) {
  T value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Signed integers are extended, as a narrow result in a wide register is.
template <class T> u64 bits_of(T value) {
  if constexpr (std::is_integral_v<T>) return value;
  u64 bits = 0;
  memcpy(&bits, &value, sizeof value);
  return bits;
}

// `a`, `b` and `c` are the operands as T, and `x` to `w` their bits.
#define DEFINE(name, Result, ...)                                    \
  table[name] = [](u64 x, u64 y, u64 z, [[maybe_unused]] u64 w) {    \
    [[maybe_unused]] T a = as<T>(x), b = as<T>(y), c = as<T>(z);     \
    return bits_of<Result>(__VA_ARGS__);                             \
  }

template <class T> void define_common(Table& table, const std::string& type) {
  DEFINE("mov" + type, T, a);
  DEFINE("selp" + type, T, z & 1 ? a : b);
  DEFINE("setp.eq" + type, bool, a == b);
  DEFINE("setp.ne" + type, bool, a < b || a > b);
  DEFINE("setp.lt" + type, bool, a < b);
  DEFINE("setp.le" + type, bool, a <= b);
  DEFINE("setp.gt" + type, bool, a > b);
  DEFINE("setp.ge" + type, bool, a >= b);
}

template <class T> T extract_field(T a, u32 start, u32 length) {
  constexpr u32 last = 8 * sizeof(T) - 1;
  u64 sign = std::is_signed_v<T> && length ? a >> std::min(start + length - 1, last) & 1 : 0, field = 0;
  for (u32 i = 0; i <= last; i++) field |= (i < length && start + i <= last ? a >> (start + i) & 1 : sign) << i;
  return field;
}

u64 insert_field(u64 field, u64 into, u32 start, u32 length) {
  for (u32 i = 0; i < length && start + i < 64; i++) into = (into & ~(1ull << (start + i))) | (field >> i & 1) << (start + i);
  return into;
}

template <class T> void define_integer(Table& table, const std::string& type) {
  using Wide = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
  constexpr u32 bits = 8 * sizeof(T);
  define_common<T>(table, type);
  DEFINE("add" + type, T, x + y);
  DEFINE("sub" + type, T, x - y);
  DEFINE("neg" + type, T, -x);
  DEFINE("abs" + type, T, a > 0 ? x : -x);
  DEFINE("mul.lo" + type, T, x * y);
  DEFINE("mul.hi" + type, T, Wide(a) * b >> bits);
  DEFINE("mul.wide" + type, u64, Wide(a) * b);
  DEFINE("mad.lo" + type, T, x * y + z);
  DEFINE("mad.wide" + type, u64, Wide(a) * b + z);
  DEFINE("div" + type, T, b ? Wide(a) / b : Wide(-1));
  DEFINE("rem" + type, T, b ? Wide(a) % b : Wide(-1));
  DEFINE("min" + type, T, std::min(a, b));
  DEFINE("max" + type, T, std::max(a, b));
  DEFINE("and" + type, T, x & y);
  DEFINE("or" + type, T, x | y);
  DEFINE("xor" + type, T, x ^ y);
  DEFINE("not" + type, T, ~x);
  DEFINE("shl" + type, T, u32(y) < bits ? x << u32(y) : 0);
  DEFINE("shr" + type, T, Wide(a) >> (u32(y) < bits ? u32(y) : bits));
  DEFINE("bfe" + type, T, extract_field(a, u8(y), u8(z)));
  DEFINE("bfi" + type, T, insert_field(x, y, u8(z), u8(w)));
  DEFINE("popc" + type, u32, std::popcount(std::make_unsigned_t<T>(a)));
  DEFINE("clz" + type, u32, std::countl_zero(std::make_unsigned_t<T>(a)));
}

template <class T> void define_float(Table& table, const std::string& type) {
  define_common<T>(table, type);
  DEFINE("add" + type, T, a + b);
  DEFINE("sub" + type, T, a - b);
  DEFINE("mul" + type, T, a * b);
  DEFINE("div" + type, T, a / b);
  DEFINE("fma" + type, T, std::fma(a, b, c));
  DEFINE("rcp" + type, T, 1 / a);
  DEFINE("sqrt" + type, T, std::sqrt(a));
  DEFINE("neg" + type, T, -a);
  DEFINE("abs" + type, T, std::abs(a));
  DEFINE("copysign" + type, T, std::copysign(b, a));
  DEFINE("min" + type, T, std::fmin(a, b));
  DEFINE("max" + type, T, std::fmax(a, b));
  DEFINE("min.NaN" + type, T, std::isunordered(a, b) ? a + b : std::fmin(a, b));
  DEFINE("max.NaN" + type, T, std::isunordered(a, b) ? a + b : std::fmax(a, b));
  DEFINE("setp.nan" + type, bool, std::isunordered(a, b));
  DEFINE("setp.num" + type, bool, !std::isunordered(a, b));
  DEFINE("setp.equ" + type, bool, !(a < b || a > b));
  DEFINE("setp.neu" + type, bool, a != b);
  DEFINE("setp.ltu" + type, bool, !(a >= b));
  DEFINE("setp.leu" + type, bool, !(a > b));
  DEFINE("setp.gtu" + type, bool, !(a <= b));
  DEFINE("setp.geu" + type, bool, !(a < b));
}

// From a float, an integer saturates. NaN gives 0, or the top bit if either type has 64 bits.
template <class To, class From> To converted(From value) {
  if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return sizeof(To) == 8 || sizeof(From) == 8 ? To(1ull << (8 * sizeof(To) - 1)) : 0;
    if (value <= From(Limits::min())) return Limits::min();
    if (value >= From(Limits::max())) return Limits::max();
  }
  return To(value);
}

template <class Visit> void each_type(Visit visit) {
  visit(u8(), ".u8"), visit(u16(), ".u16"), visit(u32(), ".u32"), visit(u64(), ".u64");
  visit(int8_t(), ".s8"), visit(int16_t(), ".s16"), visit(int32_t(), ".s32"), visit(int64_t(), ".s64");
  visit(float(), ".f32"), visit(double(), ".f64");
}

template <class To, class T> void define_conversion(Table& table, const std::string& types) {
  DEFINE("cvt" + types, To, converted<To>(a));
  if constexpr (std::is_floating_point_v<T>) {
    DEFINE("cvt.rzi" + types, To, converted<To>(std::trunc(a)));
    DEFINE("cvt.rni" + types, To, converted<To>(std::rint(a)));
    DEFINE("cvt.rmi" + types, To, converted<To>(std::floor(a)));
    DEFINE("cvt.rpi" + types, To, converted<To>(std::ceil(a)));
  }
}

u32 permute_bytes(u32 low, u32 high, u32 choices) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) {
    u32 choice = choices >> 4 * i, byte = u8((u64(high) << 32 | low) >> 8 * (choice & 7));
    result |= (choice & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

template <class Left, class Right> int dot_of_bytes(u32 left, u32 right) {
  int sum = 0;
  for (int shift = 0; shift < 32; shift += 8) sum += Left(left >> shift) * Right(right >> shift);
  return sum;
}

Table all_scalars() {
  Table table;
  each_type([&]<class To>(To, std::string to) {
    if constexpr (std::is_integral_v<To>) define_integer<To>(table, to);
    else define_float<To>(table, to);
    each_type([&]<class From>(From, std::string from) { define_conversion<To, From>(table, to + from); });
  });
  using T = u32;
  DEFINE("cvt.f32.f16", float, widen_half(a, false));
  DEFINE("cvt.f16.f32", _Float16, as<float>(x));
  DEFINE("dp4a.u32.u32", T, c + dot_of_bytes<u8, u8>(a, b));
  DEFINE("dp4a.u32.s32", T, c + dot_of_bytes<u8, int8_t>(a, b));
  DEFINE("dp4a.s32.u32", T, c + dot_of_bytes<int8_t, u8>(a, b));
  DEFINE("dp4a.s32.s32", T, c + dot_of_bytes<int8_t, int8_t>(a, b));
  DEFINE("dp2a.lo.u32.u32", T, c + u16(a) * u8(b) + (a >> 16) * u8(b >> 8));
  DEFINE("dp2a.lo.s32.s32", T, c + int16_t(a) * int8_t(b) + int16_t(a >> 16) * int8_t(b >> 8));
  DEFINE("prmt.u32", T, permute_bytes(a, b, c));
  DEFINE("shf.l.wrap.u32", T, (y << 32 | a) << (c & 31) >> 32);
  DEFINE("shf.r.wrap.u32", T, (y << 32 | a) >> (c & 31));
  DEFINE("shf.l.clamp.u32", T, (y << 32 | a) << std::min(c, 32u) >> 32);
  DEFINE("shf.r.clamp.u32", T, (y << 32 | a) >> std::min(c, 32u));
  return table;
}

}  // namespace

float widen_half(u16 bits, bool is_bfloat) { return is_bfloat ? as<float>(u32(bits) << 16) : float(as<_Float16>(bits)); }

Scalar find_scalar(const std::string& name) {
  static const Table table = all_scalars();
  auto found = table.find(name);
  return found == table.end() ? nullptr : found->second;
}
