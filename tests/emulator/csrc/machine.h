// The state of an emulated GPU, and the form of a decoded instruction.
#pragma once
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

constexpr int WARP = 32, WARPGROUP = 128;
constexpr u8 POISON = 0xff;  // NaN in every float format

enum Slot { DISCARDED, THREAD_INDEX, THREAD_COUNT, LANE, BLOCK_INDEX, GRID_SIZE = BLOCK_INDEX + 3 };

inline void require(bool condition, const char* fault) {
  if (!condition) throw std::runtime_error(fault);
}

template <class To, class From> To bit_cast(From from) {
  To to{};
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

struct Thread;
struct Cta;
using Action = std::function<void()>;

struct Span {
  u64 begin, end;
};

struct NamedBarrier {
  int arrived = 0;
  bool any = false;
  std::vector<Thread*> waiting;
};

// What a CTA sees beyond itself. One cluster runs at a time.
struct Device {
  char* parameters;
  std::vector<Span> memory;      // all that global and generic addresses may point to
  std::deque<Action> in_flight;  // copies that end when the scheduler pleases
  std::vector<Cta*> cluster;
  NamedBarrier cluster_barrier;

  char* checked(u64 address, int bytes) {
    require(address % std::min(bytes, 16) == 0, "a global address is misaligned");
    const auto holds = [&](Span span) {
      return span.begin <= address && address < span.end && bytes <= span.end - address;
    };
    if (!holds(memory[0])) {
      const auto found = std::find_if(memory.begin(), memory.end(), holds);
      require(found != memory.end(), "a global address lies in none of the launch's tensors");
      std::swap(*found, memory[0]);
    }
    return reinterpret_cast<char*>(address);
  }
};

struct Thread {
  enum State { RUNNING, POLLING, AT_WARP_STEP, AT_BARRIER, EXITED };

  u64* r;
  Cta* cta;
  Device* device;
  int index, pc = 0;
  State state = RUNNING;
  int vote_slot = DISCARDED;
  std::deque<std::vector<Action>> copy_groups{1};  // the last is still open
  std::vector<Action> tma_stores;
  std::array<char, 128> local;
};

struct Cta {
  char* shared;
  u32 shared_bytes;
  std::vector<Thread> threads;
  std::map<int, NamedBarrier> named_barriers;

  char* at(u32 address, u32 bytes) {
    require(address % std::min(bytes, 16u) == 0, "a shared address is misaligned");
    require(address < shared_bytes && bytes <= shared_bytes - address, "a shared address is out of bounds");
    return shared + address;
  }
};

// `mapa` leaves a CTA's rank, plus one, above these bits of a shared address.
constexpr int OFFSET_BITS = 24;

inline char* in_cluster(Thread& t, u32 address, u32 bytes) {
  Cta& cta = address >> OFFSET_BITS ? *t.device->cluster.at((address >> OFFSET_BITS) - 1) : *t.cta;
  const auto runs = [](const Thread& each) { return each.state != Thread::EXITED; };
  require(std::any_of(cta.threads.begin(), cta.threads.end(), runs), "a CTA is reached after it has ended");
  return cta.at(address % (1 << OFFSET_BITS), bytes);
}

struct Type {
  enum Kind { UNSIGNED, SIGNED, F64, F32, F16, BF16, E4M3 } kind;
  int bits, count = 1;  // a packed type holds two

  bool is_float() const { return kind > SIGNED; }
  u64 extended(u64 x) const {
    return kind == SIGNED ? i64(x << (64 - bits)) >> (64 - bits) : x << (64 - bits) >> (64 - bits);
  }
};

struct Opcode {
  std::string text;
  std::vector<std::string> parts;
  std::vector<Type> types;
  std::vector<int> slots;

  const std::string& name() const { return parts[0]; }
  bool has(const char* part) const { return std::find(parts.begin(), parts.end(), part) != parts.end(); }
  bool starts(const char* prefix) const { return text.rfind(prefix, 0) == 0; }
  int slot(size_t index) const { return index < slots.size() ? slots[index] : DISCARDED; }
};

// A step of one thread, or of a whole warp, which then gets its first thread.
struct Step {
  std::function<void(Thread&)> run;
  bool by_warp = false;

  explicit operator bool() const { return bool(run); }
};
