// Barriers, and the steps that a warp takes together.
#pragma once
#include "machine.h"

// An mbarrier, in the eight bytes of shared memory that the kernel gives it.
struct Barrier {
  int32_t bytes_due;
  int16_t arrivals_due;
  uint16_t arrivals : 15, parity : 1;

  static Barrier& at(Cta& cta, u32 address) { return *reinterpret_cast<Barrier*>(cta.at(address, 8)); }

  void count(int arrived, int landed_bytes) {
    arrivals_due -= arrived, bytes_due -= landed_bytes;
    require(arrivals_due >= 0, "a barrier got too many arrivals, or was never initialised");
    if (arrivals_due == 0 && bytes_due == 0) arrivals_due = arrivals, parity ^= 1;
  }
};

inline Step mbarrier_step(const Opcode& op) {
  const bool initialises = op.has("init");
  const auto barrier = [base = op.slot(!initialises), offset = op.slot(1 + !initialises)](Thread& t) -> Barrier& {
    return *reinterpret_cast<Barrier*>(in_cluster(t, t.r[base] + t.r[offset], 8));
  };
  const int d = op.slot(0), last = op.slots.back();
  if (initialises) return {[=](Thread& t) { barrier(t) = {0, int16_t(t.r[last]), uint16_t(t.r[last]), 0}; }};
  if (op.has("arrive"))
    return {[=, expects = op.has("expect_tx")](Thread& t) { barrier(t).count(1, -int(t.r[last]) * expects); }};
  if (!op.starts("mbarrier.try_wait.parity")) return {};
  return {[=](Thread& t) {
    t.r[d] = 1;
    if (barrier(t).parity == (t.r[last] & 1)) t.state = Thread::POLLING;
  }};
}

inline void arrive_at(Thread& t, NamedBarrier& barrier, int threads, bool waits) {
  if (waits) t.state = Thread::AT_BARRIER, barrier.waiting.push_back(&t);
  if (++barrier.arrived < threads) return;
  for (Thread* each : barrier.waiting) each->state = Thread::RUNNING, each->r[each->vote_slot] = barrier.any;
  for (Thread* each : barrier.waiting) each->vote_slot = DISCARDED;
  barrier = {};
}

inline void arrive_at(Thread& t, int number, int threads, bool waits) {
  arrive_at(t, t.cta->named_barriers[number], threads, waits);
}

inline Step barrier_step(const Opcode& op) {
  const int a = op.slot(0), b = op.slot(1), c = op.slot(2);
  if (op.name() == "mbarrier") return mbarrier_step(op);
  if (op.starts("barrier.cluster.arrive")) return {[](Thread&) {}};  // the kernels wait at once
  if (op.starts("barrier.cluster.wait")) {
    return {
        [](Thread& t) { arrive_at(t, t.device->cluster_barrier, t.device->cluster.size() * t.r[THREAD_COUNT], true); }};
  }
  if (op.starts("bar.sync") || op.starts("bar.arrive")) {
    return {
        [=, waits = op.has("sync")](Thread& t) { arrive_at(t, u32(t.r[a]), u32(t.r[b ? b : THREAD_COUNT]), waits); }};
  }
  if (op.starts("bar.red.or")) {
    const int vote = op.slots.back(), threads = op.slots.size() > 3 ? c : THREAD_COUNT;
    return {[=](Thread& t) {
      t.vote_slot = a, t.cta->named_barriers[t.r[b]].any |= t.r[vote] != 0;
      arrive_at(t, t.r[b], t.r[threads], true);
    }};
  }
  // A product ends for all four warps at once.
  if (op.starts("wgmma.wait_group")) {
    return {[](Thread& t) {
      const int number = -1 - t.index / WARPGROUP;
      const std::vector<Thread*>& others = t.cta->named_barriers[number].waiting;
      require(others.empty() || others.front()->pc - 1 == t.pc, "a warpgroup's warps run different products");
      arrive_at(t, number, WARPGROUP, true);
    }};
  }
  return {};
}

// Gives each lane `result(lane, inputs)` in slot `to`, where the inputs are all lanes' slot `from`.
template <class Result> Step across_lanes(int to, int from, Result result) {
  return {[=](Thread& first) {
            u32 inputs[WARP];
            for (int lane = 0; lane < WARP; lane++) inputs[lane] = (&first)[lane].r[from];
            for (int lane = 0; lane < WARP; lane++) (&first)[lane].r[to] = result((&first)[lane], lane, inputs);
          },
          true};
}

inline Step warp_step(const Opcode& op) {
  const int d = op.slot(0), a = op.slot(1);
  if (op.starts("bar.warp.sync")) return {[](Thread&) {}, true};
  if (op.starts("elect.sync")) return across_lanes(a, DISCARDED, [](Thread&, int lane, u32*) { return lane == 0; });
  if (op.starts("shfl.sync") && !op.has("down")) {
    return across_lanes(d, op.slot(2),
                        [=, b = op.slot(3), c = op.slot(4), up = op.has("up"), butterfly = op.has("bfly")](
                            Thread& t, int lane, u32* x) {
                          const int segment = up || butterfly ? 0 : t.r[c] >> 8 & 31;  // the bits that stay the lane's
                          require(u32(t.r[c]) == (up ? 0 : segment << 8 | 31), "this shuffle is not emulated");
                          const int by = t.r[b] % WARP, named = (lane & segment) | (by & ~segment);
                          const int source = up ? lane - by : butterfly ? lane ^ by : named;
                          t.r[a] = source >= 0;
                          return x[source >= 0 ? source : lane];
                        });
  }
  if (op.starts("vote.sync.any") || op.starts("vote.sync.ballot")) {
    return across_lanes(d, a, [any = op.has("any")](Thread&, int, u32* x) {
      u32 ballot = 0;
      for (int lane = 0; lane < WARP; lane++) ballot |= u32(x[lane] != 0) << lane;
      return any ? ballot != 0 : ballot;
    });
  }
  if (op.starts("redux.sync.add") || op.starts("redux.sync.max.s32")) {
    return across_lanes(d, a, [adds = op.has("add")](Thread&, int, u32* x) {
      u32 total = x[0];
      for (int lane = 1; lane < WARP; lane++) total = adds ? total + x[lane] : std::max<int>(total, x[lane]);
      return total;
    });
  }
  return {};
}
