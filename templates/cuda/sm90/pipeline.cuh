// The mbarriers of a ring of stages in shared memory, which a producer fills and consumers empty.
#pragma once
#include "ptx/barrier.cuh"

// An item is one filling of a stage. Both sides count the items that have passed through, and name each by that count.
template <int STAGES> class Pipeline {
 public:
  DEVICE static u32 stage(u32 item) { return item % STAGES; }

  DEVICE void init(int arrivals_to_fill, int arrivals_to_empty) {
    UNROLL for (int i = 0; i < STAGES; i++) {
      full_[i].init(arrivals_to_fill);
      empty_[i].init(arrivals_to_empty);
    }
  }

  DEVICE Barrier& full(u32 item) { return full_[stage(item)]; }
  DEVICE Barrier& empty(u32 item) { return empty_[stage(item)]; }
  DEVICE void wait_full(u32 item) { full(item).wait(item / STAGES % 2); }

  // Waits until the item that was in this stage before has been used. The first STAGES items pass at once.
  DEVICE void wait_empty(u32 item) { empty(item).wait(item / STAGES % 2 ^ 1); }

 private:
  Barrier full_[STAGES], empty_[STAGES];
};
