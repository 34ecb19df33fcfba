// Checks a batch's lengths and lays them out for the device. In NumPy, the many small steps took half of a plan.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <functional>
#include <vector>

namespace jitattn {
namespace {

namespace ffi = tvm::ffi;

using Integers = std::vector<int64_t>;

constexpr int64_t LARGEST_OFFSET = INT32_MAX;
constexpr int64_t LARGEST_LIMIT = (1 << 30) - 1;  // as in jitattn/api/options.py

template <class T> Integers widened(const DLTensor& tensor) {
  const auto* const first = reinterpret_cast<const T*>(static_cast<const char*>(tensor.data) + tensor.byte_offset);
  const int64_t stride = tensor.strides ? tensor.strides[0] : 1;
  Integers values(tensor.shape[0]);
  for (size_t i = 0; i < values.size(); i++) values[i] = first[int64_t(i) * stride];
  return values;
}

Integers read(ffi::AnyView given, int64_t size) {
  const DLTensor& tensor = *given.cast<DLTensor*>();
  const auto [code, bits, lanes] = tensor.dtype;
  const bool is_on_host = tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDAHost;
  if (is_on_host && tensor.ndim == 1 && tensor.shape[0] == size && lanes == 1) {
    if (code == kDLInt && bits == 32) return widened<int32_t>(tensor);
    if (code == kDLInt && bits == 64) return widened<int64_t>(tensor);
    if (code == kDLUInt && bits == 32) return widened<uint32_t>(tensor);
  }
  TVM_FFI_THROW(TypeError) << "lengths must be " << size << " integers on the host";
  return {};
}

// From a tensor of offsets, or from the number of entries that every request has.
Integers offsets_of(const char* name, ffi::AnyView given, int64_t batch) {
  if (const auto each = given.as<int64_t>()) {
    if (batch && *each > LARGEST_OFFSET / batch) {
      TVM_FFI_THROW(ValueError) << name << " gives " << batch << " requests " << *each
                                << " entries each, but their sum must be below 2**31.";
    }
    Integers offsets(batch + 1);
    for (int64_t b = 0; b <= batch; b++) offsets[b] = b * *each;
    return offsets;
  }
  Integers offsets = read(given, batch + 1);
  if (const auto fall = std::is_sorted_until(offsets.begin(), offsets.end()); fall != offsets.end()) {
    TVM_FFI_THROW(ValueError) << name << " falls from " << fall[-1] << " to " << *fall << " at entry "
                              << fall - offsets.begin()
                              << ", but must never decrease. It holds the running sum of the lengths.";
  }
  if (offsets.front() < 0 || offsets.back() > LARGEST_OFFSET) {
    TVM_FFI_THROW(ValueError) << name << " runs from " << offsets.front() << " to " << offsets.back()
                              << ", but must stay from 0 to 2**31 - 1.";
  }
  return offsets;
}

Integers counts_of(const Integers& offsets) {
  Integers counts(offsets.size() - 1);
  for (size_t b = 0; b < counts.size(); b++) counts[b] = offsets[b + 1] - offsets[b];
  return counts;
}

// The entry of a request without pages means nothing.
Integers keys_by_last_pages(const char* name, const Integers& last, Integers pages, int64_t page_size) {
  for (size_t b = 0; b < pages.size(); b++) {
    if (!pages[b]) continue;
    if (last[b] < 1 || last[b] > page_size) {
      TVM_FFI_THROW(ValueError) << name << "[" << b << "] is " << last[b] << ", but must be from 1 to page_size, "
                                << page_size << ". A full page is not 0.";
    }
    pages[b] = (pages[b] - 1) * page_size + last[b];
  }
  return pages;
}

Integers stated_keys(const char* name, Integers keys, const char* pages_name, const Integers& pages,
                     int64_t page_size) {
  for (size_t b = 0; b < keys.size(); b++) {
    if (const int64_t room = pages[b] * page_size; keys[b] < 0 || keys[b] > room) {
      TVM_FFI_THROW(ValueError) << name << "[" << b << "] is " << keys[b] << ", but must be from 0 to " << room
                                << ", which " << pages_name << " has room for.";
    }
  }
  return keys;
}

int64_t longest(const char* name, const Integers& counts) {
  int64_t most = 0;
  for (const int64_t count : counts) most = std::max(most, count);
  if (most >= LARGEST_LIMIT) {
    TVM_FFI_THROW(ValueError) << "By " << name << ", a request has " << most << " tokens, but must have fewer than "
                              << LARGEST_LIMIT << ".";
  }
  return most;
}

// Gives the table that `Lengths` in jitattn/api/wrappers/lengths.py describes. The keys are the stated ones, or else
// follow from the last pages, or else are the storage's entries. `keys_name` is the name of whichever decides.
ffi::Bytes tabulate(int64_t batch, int64_t page_size, ffi::String queries_name, ffi::AnyView given_queries,
                    ffi::String storage_name, ffi::AnyView given_storage, ffi::String keys_name, ffi::AnyView stated,
                    ffi::AnyView last_page_len) {
  const Integers rows = offsets_of(queries_name.c_str(), given_queries, batch), queries = counts_of(rows);
  if (rows.front()) {
    TVM_FFI_THROW(ValueError) << queries_name << " starts at " << rows.front()
                              << ", but must start at 0. Cut q to the batch's rows.";
  }
  const Integers storage = offsets_of(storage_name.c_str(), given_storage, batch);
  const Integers last = last_page_len == nullptr ? Integers(batch) : read(last_page_len, batch);
  Integers keys = counts_of(storage);
  if (stated != nullptr) {
    keys = stated_keys(keys_name.c_str(), read(stated, batch), storage_name.c_str(), keys, page_size);
  } else if (last_page_len != nullptr) {
    keys = keys_by_last_pages(keys_name.c_str(), last, std::move(keys), page_size);
  }
  const int64_t summary[] = {rows.back(), storage.back(), longest(queries_name.c_str(), queries),
                             longest(storage_name.c_str(), keys)};

  std::vector<int32_t> table(6 * batch + 2 + std::size(summary));
  auto next = std::copy(rows.begin(), rows.end(), table.begin());
  next = std::copy(storage.begin(), storage.end(), next);
  next = std::copy(storage.begin(), storage.end() - 1, next);
  next = std::copy(keys.begin(), keys.end(), next);
  next = std::transform(keys.begin(), keys.end(), queries.begin(), next, std::minus());
  next = std::copy(last.begin(), last.end(), next);
  std::copy(std::begin(summary), std::end(summary), next);
  return ffi::Bytes(reinterpret_cast<const char*>(table.data()), table.size() * sizeof(int32_t));
}

}  // namespace
}  // namespace jitattn

TVM_FFI_DLL_EXPORT_TYPED_FUNC(tabulate, jitattn::tabulate);
