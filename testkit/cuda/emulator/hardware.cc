// Compiled with the sanitizers, so that copies and prefetches are checked like any other access.
#include "kernels/cuda/candidates/hardware.cuh"

#include <algorithm>

#include "fragments.h"

void emulator::Copy::Finish() const {
  from ? std::memcpy(to, from, bytes) : std::memset(to, 0, bytes);
}

namespace mhc::cuda::hw {

using emulator::cluster;
using emulator::context;
using emulator::Fail;

namespace {

uint32_t ToBf16(float value) {
  const uint32_t bits = __float_as_uint(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint32_t ToFp16(float value) {
  if (std::isnan(value)) return 0x7fff;
  const uint32_t sign = std::signbit(value) << 15;
  if (std::fabs(value) >= 65520) return sign | 0x7c00;
  const int exponent = std::max(std::ilogb(value), -14);
  const uint32_t steps = std::nearbyint(std::ldexp(std::fabs(value), 10 - exponent));
  return sign | (((exponent + 14) << 10) + steps);
}

// Gives this lane's operands to its warp, and returns those of every lane.
auto& Gather(std::initializer_list<uint32_t> operands) {
  emulator::Warp& warp = *context().warp;
  auto& all = warp.operands[warp.barrier.phase() % 2];
  std::copy(operands.begin(), operands.end(), all[threadIdx.x % 32]);
  SyncWarp();
  return all;
}

size_t SharedOffset(const void* address, size_t bytes) {
  const auto& shared = context().block->shared;
  const size_t offset = static_cast<const unsigned char*>(address) - shared.data();
  if (offset >= shared.size() || offset % bytes) Fail("a bad address in shared memory");
  return offset;
}

void CheckAligned(const void* global, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(global) % bytes) Fail("a misaligned address in global memory");
}

void CheckAccess(const void* global, size_t bytes) {
  CheckAligned(global, bytes);
  if (emulator::last_grid.overlaps && !context().awaited_previous_kernel) {
    Fail("an access to global memory before the previous kernel has ended");
  }
}

// The bytes arrive as late as they may, and what was there is lost at once.
void StartCopy(void* shared, const void* global, size_t bytes, bool wanted) {
  SharedOffset(shared, bytes);
  CheckAccess(global, bytes);
  std::memset(shared, 0xff, bytes);
  context().copies.push_back({shared, wanted ? global : nullptr, bytes});
}

void CheckBulk(const void* shared, const void* global, uint32_t bytes) {
  if (emulator::settings.architecture < 90) Fail("a bulk copy before sm_90");
  if (bytes == 0 || bytes % 16) Fail("a bulk copy of a bad length");
  SharedOffset(shared, 16);
  CheckAccess(global, 16);
}

emulator::Signal& StateOf(const Signal* signal) {
  const auto found = context().block->signals.find(signal);
  if (found == context().block->signals.end()) Fail("a use of a signal that is not open");
  return found->second;
}

// Ends the phase if it can end. Its copies arrive only now.
void TryToEnd(emulator::Signal& signal) {
  if (signal.missing || signal.bytes) return;
  for (const emulator::Copy& copy : std::exchange(signal.copies, {})) copy.Finish();
  signal.missing = signal.arrivals;
  ++signal.phase;
}

// Tensor cores round their sums towards zero.
float Truncated(double value) {
  const float nearest = value;
  return std::fabs(nearest) > std::fabs(value) ? std::nextafter(nearest, 0.0f) : nearest;
}

// The first lane to go on does this for its warp.
[[gnu::no_sanitize("address", "undefined")]] void Multiply(const uint32_t (&operands)[32][6],
                                                           double (&products)[16][8]) {
  float a[16][16], b[8][16];
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 12; ++i) {
      const uint32_t bits = operands[lane][i / 2] >> (i % 2 * 16) << 16;
      const auto [row, k] = i < 8 ? emulator::PlaceInA(lane, i) : emulator::PlaceInB(lane, i - 8);
      (i < 8 ? a[row] : b[row])[k] = __builtin_bit_cast(float, bits);
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int n = 0; n < 8; ++n) {
      double sum = 0;
      for (int k = 0; k < 16; ++k) sum += double{a[m][k]} * b[n][k];
      products[m][n] = sum;
    }
  }
}

}  // namespace

uint32_t ToBf16Pair(float first, float second) { return ToBf16(first) | ToBf16(second) << 16; }
uint32_t ToFp16Pair(float first, float second) { return ToFp16(first) | ToFp16(second) << 16; }

float FromFp16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float magnitude = std::ldexp(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
  if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
  return bits >> 15 ? -magnitude : magnitude;
}

float Reciprocal(float value) {
  const auto flushed = [](float x) { return std::fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; };
  return flushed(1 / flushed(value));
}

float FromLane(float value, int lane) {
  return __uint_as_float(Gather({__float_as_uint(value)})[lane][0]);
}

void Mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::Warp& warp = *context().warp;
  const int64_t phase = warp.barrier.phase();
  const auto& operands = Gather({a[0], a[1], a[2], a[3], b[0], b[1]});
  if (std::exchange(warp.products_phase, phase) != phase) Multiply(operands, warp.products);
  for (int i = 0; i < 4; ++i) {
    const auto [row, column] = emulator::PlaceInC(threadIdx.x % 32, i);
    c[i] = Truncated(c[i] + warp.products[row][column]);
  }
}

void Store(void* global, const uint32_t (&words)[4]) {
  CheckAccess(global, sizeof words);
  std::memcpy(global, words, sizeof words);
}

void CopyAsync(void* shared, const void* global, bool wanted) {
  StartCopy(shared, global, 16, wanted);
}

void CopyAsync(float* shared, const float* global) { StartCopy(shared, global, 4, true); }

void AwaitCopies() {
  for (const emulator::Copy& copy : context().copies) copy.Finish();
  context().copies.clear();
}

void Prefetch(const void* global, uint32_t bytes) {
  CheckAligned(global, 16);
  if (bytes == 0 || bytes % 16) Fail("a prefetch of a bad length");
  for (uint32_t i = 15; i < bytes; i += 16) static_cast<const volatile char*>(global)[i];
}

void ArriveAtCluster() {
  if (emulator::last_grid.cooperative) Fail("a cluster's barrier, with no cluster");
  if (context().cluster_phase >= 0) Fail("a second arrival at the cluster's barrier");
  context().cluster_phase = cluster().barrier.Arrive(cluster().blocks.size() * blockDim.x);
}

void AwaitCluster() {
  if (context().cluster_phase < 0) Fail("a wait at the cluster's barrier, with no arrival");
  cluster().barrier.Await(std::exchange(context().cluster_phase, -1));
}

void Mailbox::Expect(uint32_t bytes) {
  if (expected_++) Fail("a mailbox is not open, or got two arrivals in a round");
  Count(bytes, *context().block);
}

void Mailbox::Await(uint32_t round) {
  if (expected_ > 1) Fail("a wait on a mailbox that is not open");
  while (round_ % 2 == round % 2) context().block->mail.Wait();
}

// The bytes arrive as early as they may.
void Mailbox::Deliver(int rank, void* place, const void* value, int bytes) {
  emulator::Block& block = cluster().blocks.at(rank);
  auto& remote = reinterpret_cast<Mailbox&>(block.shared[SharedOffset(this, sizeof *this)]);
  if (!block.running) Fail("a write to a block that has ended");
  if (remote.expected_ > 1) Fail("a write to a mailbox that is not open");
  std::memcpy(&block.shared[SharedOffset(place, bytes)], value, bytes);
  remote.Count(-bytes, block);
}

void Mailbox::Count(int bytes, emulator::Block& block) {
  bytes_ += bytes;
  if (bytes_ || !expected_) return;
  expected_ = 0;
  ++round_;
  block.mail.Wake();
}

void Signal::Open(uint32_t arrivals) {
  SharedOffset(this, sizeof *this);
  context().block->signals[this] = {int(arrivals), int(arrivals)};
}

// A phase that has copies ends as late as it may, when it is waited for. Others end at once.
void Signal::Arrive() {
  emulator::Signal& state = StateOf(this);
  if (state.missing-- == 0) Fail("too many arrivals at a signal");
  if (state.missing) return;
  if (state.copies.empty()) TryToEnd(state);
  state.waiters.Wake();
}

void Signal::ArriveAfterCopies() {
  for (const emulator::Copy& copy : std::exchange(context().copies, {})) {
    StateOf(this).copies.push_back(copy);
  }
  Arrive();
}

void Signal::ArriveExpecting(uint32_t bytes) {
  StateOf(this).bytes += bytes;
  Arrive();
}

void Signal::BulkLoad(void* shared, const void* global, uint32_t bytes) {
  CheckBulk(shared, global, bytes);
  std::memset(shared, 0xff, bytes);
  StateOf(this).bytes -= bytes;
  StateOf(this).copies.push_back({shared, global, bytes});
}

void Signal::Await(uint32_t phase) {
  emulator::Signal& state = StateOf(this);
  for (TryToEnd(state); state.phase == phase; TryToEnd(state)) state.waiters.Wait();
  if (state.phase != phase + 1)
    Fail("a wait for a phase that the hardware cannot tell from another");
}

bool AllLanes(bool holds) {
  const auto& all = Gather({holds});
  return std::all_of(all, all + 32, [](const auto& operands) { return operands[0]; });
}

void FenceForBulk() {
  if (++context().warp->fences % 32 == 0) context().block->fenced = context().block->shared;
}

// Shared memory is read as late as it may be.
void BulkStore(void* global, const void* shared, uint32_t bytes) {
  CheckBulk(shared, global, bytes);
  const auto& fenced = context().block->fenced;
  if (fenced.empty() || std::memcmp(&fenced[SharedOffset(shared, 16)], shared, bytes)) {
    Fail("a bulk store of what was written after the last fence");
  }
  context().stores.back().push_back({global, shared, bytes});
  context().stores_unawaited = true;
}

void CommitStores() { context().stores.emplace_back(); }

void FinishStores(size_t newest) {
  auto& groups = context().stores;
  for (; groups.size() > newest + 1; groups.erase(groups.begin())) {
    for (const emulator::Copy& copy : groups.front()) copy.Finish();
  }
}

void AwaitStores() {
  FinishStores(0);
  context().stores_unawaited = !context().stores.back().empty();
}

// Two of the words come at once, and the others as late as they may. Which two depends on the
// order.
void Publish(void* global, const uint32_t (&words)[4]) {
  CheckAccess(global, sizeof words);
  for (int i = 0; i < 4; ++i) {
    uint32_t* place = static_cast<uint32_t*>(global) + i;
    if (i / 2 == emulator::settings.order % 2) {
      *place = words[i];
    } else {
      static_cast<void>(*static_cast<volatile uint32_t*>(place));  // for the sanitizer
      cluster().late_words[place] = words[i];
    }
  }
  cluster().peekers.Wake();
}

void Peek(const void* global, uint32_t (&words)[4]) {
  CheckAccess(global, sizeof words);
  std::memcpy(words, global, sizeof words);
}

void SyncGrid() {
  if (!emulator::last_grid.cooperative) Fail("a barrier for a grid that is not cooperative");
  cluster().DeliverLateWords();
  cluster().barrier.Sync(gridDim.x * blockDim.x);
}

}  // namespace mhc::cuda::hw
