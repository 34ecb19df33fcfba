// The addresses that `note` has read last on this thread. Taking a tensor from Python again would cost more.
#pragma once
#include <cstdint>

namespace jitattn {

struct Noted {
  static constexpr int MOST_ARGUMENTS = 64, SERIAL_BITS = 16;

  int64_t ticket = -1;  // the signature, and below it a serial number, so that no later note passes for this one
  uint16_t serial = 0;
  int count = 0;
  char* addresses[MOST_ARGUMENTS] = {};  // null for an argument that is no tensor
};

inline thread_local Noted noted;

}  // namespace jitattn
