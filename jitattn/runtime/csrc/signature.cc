// The keys under which a call is remembered. Python takes ten times as long to read the same metadata.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <unordered_map>

#include "driver.h"
#include "noted.h"

namespace jitattn {
namespace {

namespace ffi = tvm::ffi;

template <class T> void append(std::string& key, const T* values, size_t count = 1) {
  key.append(reinterpret_cast<const char*>(values), count * sizeof(T));
}

int64_t address(DLTensor* tensor) { return reinterpret_cast<uintptr_t>(tensor->data) + tensor->byte_offset; }

void append_tensor(std::string& key, DLTensor& tensor) {
  const uint8_t facts[] = {uint8_t(address(&tensor) & 15), uint8_t(tensor.ndim), tensor.strides != nullptr};
  append(key, &facts);
  append(key, &tensor.device);
  append(key, &tensor.dtype);
  append(key, tensor.shape, tensor.ndim);
  if (tensor.strides) append(key, tensor.strides, tensor.ndim);
}

// Leaves out the sizes that count items. A tensor of three axes or more holds matrices, whose size and alignment stay.
void append_outline(std::string& key, DLTensor& tensor) {
  const bool holds_matrices = tensor.ndim >= 3;
  const uint8_t facts[] = {uint8_t(holds_matrices ? address(&tensor) & 15 : 0), uint8_t(tensor.ndim),
                           tensor.strides != nullptr};
  append(key, &facts);
  append(key, &tensor.device);
  append(key, &tensor.dtype);
  for (int axis = 0; axis < tensor.ndim; axis++) key.push_back(char(std::min<int64_t>(tensor.shape[axis], 2)));
  if (tensor.strides && tensor.ndim) key.push_back(tensor.strides[tensor.ndim - 1] == 1);
  if (!holds_matrices) return;
  append(key, tensor.shape + tensor.ndim - 2, 2);
  for (int axis = 0; tensor.strides && axis < tensor.ndim; axis++) key.push_back(char(tensor.strides[axis] & 15));
}

using AppendTensor = void(std::string&, DLTensor&);

// Python hashes and compares a number much faster than these few hundred bytes. No number is ever used for two keys of
// one kind, so forgetting them all costs the caller only a miss.
template <AppendTensor KIND> int64_t number_of(const std::string& key) {
  constexpr size_t MOST_KEYS = 8192;
  static std::unordered_map<std::string, int64_t> numbers;
  static int64_t issued = 0;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (numbers.size() == MOST_KEYS) numbers.clear();
  const auto [entry, is_new] = numbers.try_emplace(key, issued);
  issued += is_new;
  return entry->second;
}

// Equal only for arguments of equal types and values; for tensors, of equal device, dtype, layout and alignment, or
// whatever `KIND` keeps of those. `unread` has a bit for each argument of which only the type counts.
template <AppendTensor KIND = append_tensor> int64_t signature(ffi::PackedArgs args, uint64_t unread = 0) {
  std::string key;
  key.reserve(1024);
  for (int i = 0; i < args.size(); i++) {
    const TVMFFIAny raw = args[i].CopyToTVMFFIAny();
    key.push_back(char(raw.type_index));
    if (i < 64 && unread >> i & 1) continue;
    switch (raw.type_index) {
      case kTVMFFINone: break;
      case kTVMFFIBool:
      case kTVMFFIInt:
      case kTVMFFIFloat: append(key, &raw.v_int64); break;
      case kTVMFFITensor:
      case kTVMFFIDLTensorPtr: KIND(key, *args[i].cast<DLTensor*>()); break;
      default: TVM_FFI_THROW(TypeError) << "argument " << i << " is neither a tensor, a number nor None";
    }
  }
  return number_of<KIND>(key);
}

// Takes the signature, and keeps the addresses for `relaunch`. Gives their ticket.
int64_t note(ffi::PackedArgs args) {
  if (args.size() > Noted::MOST_ARGUMENTS) TVM_FFI_THROW(TypeError) << "there are too many arguments";
  const int64_t number = signature(args);
  Noted& own = noted;
  own.count = args.size();
  for (int i = 0; i < args.size(); i++) {
    const bool is_tensor = args[i].type_index() == kTVMFFITensor || args[i].type_index() == kTVMFFIDLTensorPtr;
    own.addresses[i] = is_tensor ? reinterpret_cast<char*>(address(args[i].cast<DLTensor*>())) : nullptr;
  }
  return own.ticket = number << Noted::SERIAL_BITS | ++own.serial;
}

// Whether work on this tensor may go into a graph. The default stream cannot be captured, which spares the driver.
bool may_be_captured(const DLTensor& tensor) {
  const auto [type, index] = tensor.device;
  if (type != kDLCUDA) return type != kDLCPU;
  const auto stream = static_cast<CUstream>(TVMFFIEnvGetStream(kDLCUDA, index));
  CUstreamCaptureStatus status;
  return stream && (DRIVER_FUNCTION(cuStreamIsCapturing)(stream, &status) != CUDA_SUCCESS ||
                    status != CU_STREAM_CAPTURE_STATUS_NONE);
}

}  // namespace
}  // namespace jitattn

// For tensors that are not torch's. tvm-ffi 0.1.11 does not give Python their addresses.
TVM_FFI_DLL_EXPORT_TYPED_FUNC(address, jitattn::address);

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_signature(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  const tvm::ffi::PackedArgs packed(reinterpret_cast<const tvm::ffi::AnyView*>(args), count);
  *reinterpret_cast<tvm::ffi::Any*>(result) = jitattn::signature(packed);
  TVM_FFI_SAFE_CALL_END();
}

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_note(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  const tvm::ffi::PackedArgs packed(reinterpret_cast<const tvm::ffi::AnyView*>(args), count);
  *reinterpret_cast<tvm::ffi::Any*>(result) = jitattn::note(packed);
  TVM_FFI_SAFE_CALL_END();
}

// outline(unread, *arguments) is like the signature, but the same for tensors that differ only in how many items they
// hold, from two on.
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_outline(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  const tvm::ffi::PackedArgs packed(reinterpret_cast<const tvm::ffi::AnyView*>(args), count);
  if (!count) TVM_FFI_THROW(TypeError) << "there are no arguments";
  const uint64_t unread = packed[0].cast<int64_t>();
  *reinterpret_cast<tvm::ffi::Any*>(result) = jitattn::signature<jitattn::append_outline>(packed.Slice(1), unread);
  TVM_FFI_SAFE_CALL_END();
}

// The signature, or None if the current stream of the first argument, a tensor, may be capturing.
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_eager_signature(void*, const TVMFFIAny* args, int32_t count,
                                                            TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  const tvm::ffi::PackedArgs packed(reinterpret_cast<const tvm::ffi::AnyView*>(args), count);
  if (count && !jitattn::may_be_captured(*packed[0].cast<DLTensor*>())) {
    *reinterpret_cast<tvm::ffi::Any*>(result) = jitattn::signature(packed);
  }
  TVM_FFI_SAFE_CALL_END();
}
