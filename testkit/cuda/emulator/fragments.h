// Where each value of each lane lies in the operands of mma.m16n8k16, from the PTX manual.
#pragma once

namespace emulator {

struct Place {
  int row, column;
};

// A is [m, k], with 8 values a lane.
constexpr Place PlaceInA(int lane, int value) {
  return {lane / 4 + (value & 2) * 4, lane % 4 * 2 + (value & 1) + (value & 4) * 2};
}

// B is given as [n, k], with 4 values a lane.
constexpr Place PlaceInB(int lane, int value) {
  return {lane / 4, lane % 4 * 2 + (value & 1) + (value & 2) * 4};
}

// C is [m, n], with 4 values a lane.
constexpr Place PlaceInC(int lane, int value) {
  return {lane / 4 + (value & 2) * 4, lane % 4 * 2 + (value & 1)};
}

}  // namespace emulator
