#include "counters.h"

#include <memory>

#include "driver.h"

namespace jitattn {

constexpr size_t SLOTS_A_SLAB = 128;

struct Counters::Lease {
  Counters* pool;
  Owner owner;
};

Counters& Counters::of(CUcontext primary) {
  // Never destroyed: the driver may return a graph's slot while the process exits.
  static auto* const pools = new std::map<CUcontext, Counters*>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  Counters*& pool = (*pools)[primary];
  if (!pool) pool = new Counters(primary);
  return *pool;
}

Counters::Counters(CUcontext primary) : primary_(primary) { grow(); }

// Zeroes a new slab on a stream of its own, so it neither joins a capture nor waits for the caller's work.
void Counters::grow() {
  const ContextScope context(primary_);
  const RelaxedCaptureScope relaxed;
  CUdeviceptr slab;
  CUstream stream;
  DRIVER(cuMemAlloc, &slab, SLOTS_A_SLAB * SLOT_BYTES);
  DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  DRIVER(cuMemsetD8Async, slab, 0, SLOTS_A_SLAB * SLOT_BYTES, stream);
  DRIVER(cuStreamSynchronize, stream);
  DRIVER(cuStreamDestroy, stream);
  const std::lock_guard lock(mutex_);
  for (size_t slot = 0; slot < SLOTS_A_SLAB; slot++) {
    slots_.emplace_back().words = slab + slot * SLOT_BYTES;
    free_.push_back(&slots_.back());
  }
}

// The driver calls back once the graph and all its executables are gone and have finished running.
void Counters::release_with(CUgraph graph, Owner owner) {
  const auto release = [](void* pointer) {
    const std::unique_ptr<Lease> lease(static_cast<Lease*>(pointer));
    const std::lock_guard lock(lease->pool->mutex_);
    lease->pool->free_.push_back(lease->pool->taken_.extract(lease->owner).mapped());
  };
  CUuserObject object;
  DRIVER(cuUserObjectCreate, &object, new Lease{this, owner}, release, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  DRIVER(cuGraphRetainUserObject, graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
}

std::pair<Counters::Slot*, bool> Counters::slot_for(CUstream stream) {
  CUstreamCaptureStatus status;
  cuuint64_t capture = 0;
  CUgraph graph = nullptr;
  DRIVER(cuStreamGetCaptureInfo, stream, &status, &capture, &graph, nullptr, nullptr);
  const bool capturing = status == CU_STREAM_CAPTURE_STATUS_ACTIVE;

  // A destroyed stream's handle can come back while its work still runs. Its id cannot.
  unsigned long long stream_id = reinterpret_cast<uintptr_t>(stream);
  if (!capturing) DRIVER(cuStreamGetId, stream, &stream_id);
  const Owner owner{capturing ? capture + 1 : 0, stream_id};

  std::unique_lock lock(mutex_);
  while (free_.empty() && !taken_.count(owner)) {
    lock.unlock();
    grow();
    lock.lock();
  }
  if (const auto found = taken_.find(owner); found != taken_.end()) return {found->second, capturing};
  Slot* const slot = taken_[owner] = free_.back();
  free_.pop_back();
  lock.unlock();
  if (capturing) release_with(graph, owner);
  return {slot, capturing};
}

}  // namespace jitattn
