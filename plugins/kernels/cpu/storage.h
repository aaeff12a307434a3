// Loads and stores of each stream dtype.
#pragma once

#include "kernels/call.h"
#include "kernels/cpu/simd.h"

namespace mhc::cpu {
namespace {

// Round gives the nearest value that the dtype holds; Store writes that same value.
template <DType>
struct Storage;

template <>
struct Storage<DType::kFp32> {
  using Element = float;
  static MHC_INLINE Vec Load(const Element* from) { return Read<Vec>(from); }
  static MHC_INLINE Vec Round(Vec value) { return value; }
  static MHC_INLINE void Store(Element* to, Vec value) { Write(to, value); }
};

template <>
struct Storage<DType::kBf16> {
  using Element = uint16_t;
  static MHC_INLINE Vec Load(const Element* from) { return Vec(Widen(Read<Halves>(from))); }
  static MHC_INLINE Vec Round(Vec value) { return Vec(Carry(value) & 0xffff0000); }
  static MHC_INLINE void Store(Element* to, Vec value) { Write(to, Narrow(Carry(value))); }

 private:
  // Rounds the upper half to nearest even. NaN is left alone: its payload could carry out.
  static MHC_INLINE Bits Carry(Vec value) {
    const Bits bits = Bits(value);
    return value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits;
  }
};

template <>
struct Storage<DType::kFp16> {
  using Element = uint16_t;
  static MHC_INLINE Vec Load(const Element* from) { return FromFp16(Read<Halves>(from)); }
  static MHC_INLINE Vec Round(Vec value) { return FromFp16(ToFp16(value)); }
  static MHC_INLINE void Store(Element* to, Vec value) { Write(to, ToFp16(value)); }
};

}  // namespace
}  // namespace mhc::cpu
