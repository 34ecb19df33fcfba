// Loads, stores and copies. An asynchronous copy poisons its target at once and lands late, so a missing wait shows.
#pragma once
#include "barriers.h"

// What tests/emulator/device.py leaves in a tensor map's place.
struct TensorMap {
  u64 sizes[5], byte_strides[4];
  u32 box[5], rank, item_bytes, swizzle_bytes;
  u64 address;
};

inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

// Calls `move(shared, global)` for each 16 bytes of a box. `global` is null outside the tensor.
template <class Move>
void for_each_chunk(Thread& t, Cta& cta, const TensorMap& map, std::array<int, 5> corner, u32 shared, Move move) {
  require(map.rank == 5 && map.box[3] * map.box[4] == 1, "boxes of more than three axes are not emulated");
  require(shared % 128 == 0, "a box is misaligned in shared memory");
  // A box that is narrower than the swizzle leaves the rest of each row alone.
  for (u32 row = 0; row < map.box[1] * map.box[2]; row++, shared += map.swizzle_bytes) {
    for (u32 column = 0; column < map.box[0]; column += 16 / map.item_bytes) {
      const i64 at[5] = {corner[0] + i64(column), corner[1] + i64(row % map.box[1]), corner[2] + i64(row / map.box[1]),
                         corner[3], corner[4]};
      u64 address = map.address;
      bool inside = true;
      for (int axis = 0; axis < 5; axis++) {
        inside &= u64(at[axis]) < map.sizes[axis];
        address += at[axis] * (axis ? map.byte_strides[axis - 1] : map.item_bytes);
      }
      move(cta.at(swizzled(shared + column * map.item_bytes, map.swizzle_bytes), 16),
           inside ? t.device->checked(address, 16) : nullptr);
    }
  }
}

inline Step tma_step(const Opcode& op) {
  const bool loads = op.starts("cp.async.bulk.tensor.5d.shared");
  return {[loads, multicasts = op.has("multicast::cluster"), s = op.slots](Thread& t) {
    const int first = loads ? 2 : 0;
    const TensorMap map = *reinterpret_cast<TensorMap*>(t.device->checked(t.r[s[first]], 128));
    std::array<int, 5> corner;
    for (int axis = 0; axis < 5; axis++) corner[axis] = t.r[s[first + 1 + axis]];
    const u32 shared = loads ? t.r[s[0]] + t.r[s[1]] : t.r[s[6]] + t.r[s[7]];
    if (!loads) {
      require(*std::min_element(corner.begin(), corner.end()) >= 0, "a box is stored at a negative coordinate");
      return t.tma_stores.push_back([=, &t] {
        for_each_chunk(t, *t.cta, map, corner, shared, [](char* from, char* to) { to&& std::memcpy(to, from, 16); });
      });
    }
    for (size_t rank = 0; rank < t.device->cluster.size(); rank++) {
      Cta& cta = *t.device->cluster[rank];
      if (multicasts ? !(t.r[s[10]] >> rank & 1) : &cta != t.cta) continue;
      for_each_chunk(t, cta, map, corner, shared, [](char* to, char*) { std::memset(to, POISON, 16); });
      t.device->in_flight.push_back([=, &t, &cta, &landed = Barrier::at(cta, t.r[s[8]] + t.r[s[9]])] {
        for_each_chunk(t, cta, map, corner, shared,
                       [](char* to, char* from) { from ? std::memcpy(to, from, 16) : std::memset(to, 0, 16); });
        landed.count(0, map.box[0] * map.box[1] * map.box[2] * map.item_bytes);
      });
    }
  }};
}

// Stores contiguous bytes, or adds them as floats.
inline Step bulk_store_step(const Opcode& op) {
  const bool adds = op.has("reduce");
  if (adds && !(op.has("add") && op.has("f32"))) return {};
  return {[adds, s = op.slots](Thread& t) {
    const u32 bytes = t.r[s[4]];
    float* const to = reinterpret_cast<float*>(t.device->checked(t.r[s[0]] + t.r[s[1]], bytes));
    const float* const from = reinterpret_cast<float*>(t.cta->at(t.r[s[2]] + t.r[s[3]], bytes));
    t.tma_stores.push_back([=] {
      if (adds) std::transform(from, from + bytes / 4, to, to, std::plus());
      else std::memcpy(to, from, bytes);
    });
  }};
}

inline void end_copy_groups(Thread& t, size_t left_running) {
  for (; t.copy_groups.size() > left_running + 1; t.copy_groups.pop_front()) {
    for (const Action& copy : t.copy_groups.front()) copy();
  }
}

inline Step copy_step(const Opcode& op) {
  const int a = op.slot(0), b = op.slot(1);
  if (op.starts("cp.async.bulk.tensor.5d")) return tma_step(op);
  if (op.starts("cp.async.bulk.shared")) {
    return {[s = op.slots](Thread& t) {
      const u32 bytes = t.r[s[4]];
      char *const to = t.cta->at(t.r[s[0]] + t.r[s[1]], bytes), *const from =
                                                                    t.device->checked(t.r[s[2]] + t.r[s[3]], bytes);
      std::memset(to, POISON, bytes);
      t.device->in_flight.push_back([=, &landed = Barrier::at(*t.cta, t.r[s[5]] + t.r[s[6]])] {
        std::memcpy(to, from, bytes), landed.count(0, bytes);
      });
    }};
  }
  if (op.starts("cp.async.bulk.global") || op.starts("cp.reduce.async.bulk.global")) return bulk_store_step(op);
  if (op.starts("cp.async.bulk.commit_group")) return {[](Thread&) {}};
  if (op.starts("cp.async.bulk.wait_group")) {
    return {[](Thread& t) {
      for (const Action& store : t.tma_stores) store();
      t.tma_stores.clear();
    }};
  }
  if (op.has("commit_group")) return {[](Thread& t) { t.copy_groups.emplace_back(); }};
  if (op.has("wait_group")) return {[=](Thread& t) { end_copy_groups(t, u32(t.r[a])); }};
  if (op.has("wait_all")) return {[](Thread& t) { t.copy_groups.emplace_back(), end_copy_groups(t, 0); }};
  if (op.starts("cp.async.mbarrier.arrive")) {
    return {[=, counts_itself_in = !op.has("noinc")](Thread& t) {
      Barrier::at(*t.cta, t.r[a] + t.r[b]).arrivals_due += counts_itself_in;
      t.device->in_flight.push_back(
          [copies = std::move(t.copy_groups.back()), &landed = Barrier::at(*t.cta, t.r[a] + t.r[b])] {
            for (const Action& copy : copies) copy();
            landed.count(1, 0);
          });
      t.copy_groups.back().clear();
    }};
  }
  if (!op.has("cg") && !op.has("ca")) return {};
  return {[s = op.slots, sized = op.has("sized")](Thread& t) {
    const u32 bytes = t.r[s[4]], last = s.size() > 5 ? t.r[s[5]] : bytes, read = sized ? last : last ? 0 : bytes;
    char* const to = t.cta->at(t.r[s[0]] + t.r[s[1]], bytes);
    const char* const from = read ? t.device->checked(t.r[s[2]] + t.r[s[3]], bytes) : to;
    std::memset(to, POISON, bytes);
    t.copy_groups.back().push_back([=] { std::memset(to, 0, bytes), std::memcpy(to, from, read); });
  }};
}

inline Step access_step(const Opcode& op) {
  const bool loads = op.name() == "ld";
  const int count = op.has("v4") ? 4 : op.has("v2") ? 2 : 1, bytes = op.types[0].bits / 8;
  return {[=, s = op.slots, type = op.types[0], shared = op.has("shared") || op.has("shared::cta"),
           parameter = op.has("param"), local = op.has("local")](Thread& t) {
    const u64 address = t.r[s[loads ? count : 0]] + t.r[s[loads ? count + 1 : 1]];
    require(!local || address + count * bytes <= t.local.size(), "a local address is out of bounds");
    char* const place = local       ? &t.local[address]
                        : shared    ? t.cta->at(address, count * bytes)
                        : parameter ? t.device->parameters + address
                                    : t.device->checked(address, count * bytes);
    for (int i = 0; i < count; i++) {
      u64 value = 0;
      if (loads) std::memcpy(&value, place + i * bytes, bytes), t.r[s[i]] = type.extended(value);
      else std::memcpy(place + i * bytes, &t.r[s[2 + i]], bytes);
    }
  }};
}

inline Step memory_step(const Opcode& op) {
  const int d = op.slot(0), a = op.slot(1);
  if (op.name() == "mapa")
    return {[=, rank = op.slot(2)](Thread& t) { t.r[d] = t.r[a] | (t.r[rank] + 1) << OFFSET_BITS; }};
  if (op.starts("st.async")) {
    return {[s = op.slots](Thread& t) {
      char *const to = in_cluster(t, t.r[s[0]] + t.r[s[1]], 4), *const landed = in_cluster(t, t.r[s[3]] + t.r[s[4]], 8);
      t.device->in_flight.push_back(
          [=, value = u32(t.r[s[2]])] { std::memcpy(to, &value, 4), reinterpret_cast<Barrier*>(landed)->count(0, 4); });
    }};
  }
  if (op.name() == "ld" || op.name() == "st") return access_step(op);
  if (op.name() == "cp") return copy_step(op);
  if ((op.name() == "atom" || op.name() == "red") && op.has("u32") && (op.has("add") || op.has("inc"))) {
    const int first = op.name() == "atom";  // `red` has no result
    return {[adds = op.has("add"), result = first ? d : DISCARDED, base = op.slot(first), offset = op.slot(first + 1),
             amount = op.slot(first + 2)](Thread& t) {
      u32 &word = *reinterpret_cast<u32*>(t.device->checked(t.r[base] + t.r[offset], 4)), operand = t.r[amount];
      t.r[result] = word;
      word = adds ? word + operand : word >= operand ? 0 : word + 1;
    }};
  }
  if (op.name() == "atom" && op.has("f32") && op.has("add")) {
    return {[=, base = op.slot(1), offset = op.slot(2), amount = op.slot(3)](Thread& t) {
      u32& word = *reinterpret_cast<u32*>(t.device->checked(t.r[base] + t.r[offset], 4));
      constexpr Type F32{Type::F32, 32};
      const u32 sum = bits_of(value_of(word, F32) + value_of(t.r[amount], F32), F32);
      t.r[d] = word;
      word = sum;
    }};
  }
  if (op.name() == "cvta" && !op.has("local")) {
    return {[=, sign = op.has("to") ? -1 : 1, shared = op.has("shared"), parameter = op.has("param")](Thread& t) {
      t.r[d] = t.r[a] + sign * i64(shared ? t.cta->shared : parameter ? t.device->parameters : nullptr);
    }};
  }
  return {};
}
