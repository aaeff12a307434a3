// Loads and stores of each stream dtype.
#pragma once

#include "kernels/call.h"
#include "kernels/cpu/simd.h"

namespace mhc::cpu {
namespace {

// Two vectors of consecutive columns, in whatever order their dtype converts fastest.
struct VecPair {
  Vec first, second;
};

MHC_INLINE VecPair operator*(Vec a, VecPair b) { return {a * b.first, a * b.second}; }
MHC_INLINE VecPair Fma(Vec a, VecPair b, VecPair c) {
  return {Fma(a, b.first, c.first), Fma(a, b.second, c.second)};
}

// Round gives the nearest value that the dtype holds; Store writes that same value.
// Both also take a VecPair, which must be computed only from what LoadPair and AsFactor returned.
template <DType>
struct Storage;

template <>
struct Storage<DType::kFp32> {
  using Element = float;
  static MHC_INLINE Vec Load(const Element* from) { return Read<Vec>(from); }
  static MHC_INLINE Vec Round(Vec value) { return value; }
  static MHC_INLINE void Store(Element* to, Vec value) { Write(to, value); }

  static MHC_INLINE float AsFactor(float value) { return value; }
  static MHC_INLINE VecPair LoadPair(const Element* from) {
    return {Load(from), Load(from + kLanes)};
  }
  static MHC_INLINE VecPair Round(VecPair pair) { return pair; }
  static MHC_INLINE void Store(Element* to, VecPair pair) {
    Store(to, pair.first), Store(to + kLanes, pair.second);
  }
};

template <>
struct Storage<DType::kBf16> {
  using Element = uint16_t;
  static MHC_INLINE Vec Load(const Element* from) { return Vec(Widen(Read<Halves>(from))); }
  static MHC_INLINE Vec Round(Vec value) { return Vec(CarryUnlessNan(value) & kUpper); }
  static MHC_INLINE void Store(Element* to, Vec value) { Write(to, Narrow(CarryUnlessNan(value))); }

  // A pair is the even columns and the odd ones, which takes no shuffle. Nor does it need a test
  // for NaN: arithmetic keeps a NaN's payload, and its lower half is 0 in every operand.
  static MHC_INLINE float AsFactor(float value) {
    return value == value ? value : __builtin_nanf("");
  }
  static MHC_INLINE VecPair LoadPair(const Element* from) {
    const Bits words = Bits(InRegister(Read<Vec>(from)));
    return {Vec(words << 16), Vec(words & kUpper)};
  }
  static MHC_INLINE VecPair Round(VecPair pair) {
    return {Vec(Carry(pair.first) & kUpper), Vec(Carry(pair.second) & kUpper)};
  }
  static MHC_INLINE void Store(Element* to, VecPair pair) {
    Write(to, Carry(pair.first) >> 16 | (Carry(pair.second) & kUpper));
  }

 private:
  static constexpr uint32_t kUpper = 0xffff0000;

  // Rounds the upper half to nearest even. The lower half of a NaN could carry out.
  static MHC_INLINE Bits Carry(Vec value) { return Bits(value) + 0x7fff + (Bits(value) >> 16 & 1); }
  static MHC_INLINE Bits CarryUnlessNan(Vec value) {
    return value == value ? Carry(value) : Bits(value);
  }
};

template <>
struct Storage<DType::kFp16> {
  using Element = uint16_t;
  static MHC_INLINE Vec Load(const Element* from) { return FromFp16(Read<Halves>(from)); }
  static MHC_INLINE Vec Round(Vec value) { return FromFp16(ToFp16(value)); }
  static MHC_INLINE void Store(Element* to, Vec value) { Write(to, ToFp16(value)); }

  static MHC_INLINE float AsFactor(float value) { return value; }
  static MHC_INLINE VecPair LoadPair(const Element* from) {
    return {Load(from), Load(from + kLanes)};
  }
  static MHC_INLINE VecPair Round(VecPair pair) { return {Round(pair.first), Round(pair.second)}; }
  static MHC_INLINE void Store(Element* to, VecPair pair) {
    Store(to, pair.first), Store(to + kLanes, pair.second);
  }
};

}  // namespace
}  // namespace mhc::cpu
