// Device words that kernels count in and leave at zero, so that no launch has to clear them.
#pragma once
#include <cuda.h>

#include <cstdint>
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

  // The pool of the current context. It lives as long as the process, since graphs point into it.
  static Counters& of(CUcontext context);

  CUdeviceptr slot_for(CUstream stream);

 private:
  using Owner = std::pair<uint64_t, uint64_t>;  // the capture, or 0 outside one, and the stream
  struct Lease;

  Counters();
  void grow();
  void release_with(CUgraph graph, Owner owner);

  std::mutex mutex_;  // guards the two containers; never held across a driver call, as the driver calls back
  std::map<Owner, CUdeviceptr> taken_;
  std::vector<CUdeviceptr> free_;
};

}  // namespace jitattn
