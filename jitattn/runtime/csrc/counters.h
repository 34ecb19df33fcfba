// Device words that kernels count in and leave at zero, so that no launch has to clear them.
#pragma once
#include <cuda.h>

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

namespace jitattn {

// Launches that can overlap must not share words. So each stream has a slot, and so has each stream of each capture:
// graphs that were captured on one stream may be replayed on several.
class Counters {
 public:
  static constexpr size_t SLOT_BYTES = 2048;

  struct Slot {
    CUdeviceptr words;
    // Held across a call's launches. Those may overlap each other, and divide the words on that understanding, so no
    // other thread's may come between them.
    std::mutex enqueuing;
  };

  // A device's pool, by its primary context. It lives as long as the process, since graphs point into it.
  static Counters& of(CUcontext primary);

  // Also says whether the stream is capturing.
  std::pair<Slot*, bool> slot_for(CUstream stream);

 private:
  using Owner = std::pair<uint64_t, uint64_t>;  // the capture, or 0 outside one, and the stream
  struct Lease;

  explicit Counters(CUcontext primary);
  void grow();
  void release_with(CUgraph graph, Owner owner);

  const CUcontext primary_;
  std::mutex mutex_;  // guards the containers; never held across a driver call, as the driver calls back
  std::deque<Slot> slots_;
  std::map<Owner, Slot*> taken_;
  std::vector<Slot*> free_;
};

}  // namespace jitattn
