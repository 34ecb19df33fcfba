// A ring of buffers in shared memory, which one side fills and the other uses.
#pragma once
#include "ptx/barrier.cuh"

// Both sides count the items that have passed through, and name an item by that count.
template <int STAGES> class Pipeline {
 public:
  DEVICE static u32 stage(u32 item) { return item % STAGES; }

  DEVICE void init(int arrivals_to_fill, int arrivals_to_free) {
    UNROLL for (int i = 0; i < STAGES; i++) {
      full_[i].init(arrivals_to_fill);
      free_[i].init(arrivals_to_free);
    }
  }

  DEVICE Barrier& full(u32 item) { return full_[stage(item)]; }
  DEVICE Barrier& free(u32 item) { return free_[stage(item)]; }
  DEVICE void wait_until_full(u32 item) { full(item).wait(item / STAGES % 2); }

  // Waits until the item that was in this stage before has been used. The first STAGES items pass at once.
  DEVICE void wait_for_room(u32 item) { free(item).wait(item / STAGES % 2 ^ 1); }

 private:
  Barrier full_[STAGES], free_[STAGES];
};
