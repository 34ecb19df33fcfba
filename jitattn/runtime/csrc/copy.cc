// Copies to a GPU that never wait for it. Through torch, each takes a pinned allocation and several dispatches.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "driver.h"

namespace jitattn {
namespace {

namespace ffi = tvm::ffi;

// Pinned memory, which is free again once its event has happened.
struct Stage {
  char* memory;
  size_t bytes;
  CUevent read;
};

// A device's stages. They live as long as the process, and there are as many as were ever in flight at once.
class Stages {
 public:
  static Stages& of(int device) {
    static auto* const all = new std::map<int, Stages*>;
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    Stages*& stages = (*all)[device];
    if (!stages) stages = new Stages(device);
    return *stages;
  }

  CUcontext context() const { return context_; }

  Stage take(size_t least_bytes) {
    Stage stage{nullptr, LEAST_BYTES, nullptr};
    while (stage.bytes < least_bytes) stage.bytes *= 2;
    const RelaxedCaptureScope relaxed;  // another stream may be capturing
    {
      const std::lock_guard lock(mutex_);
      std::deque<Stage>& used = used_[stage.bytes];
      for (auto each = used.begin(); each != used.end(); ++each) {  // streams do not finish in order
        if (DRIVER_FUNCTION(cuEventQuery)(each->read) != CUDA_SUCCESS) continue;
        stage = *each;
        used.erase(each);
        return stage;
      }
    }
    const ContextScope primary(context_);  // a green context may be destroyed, and its events with it
    DRIVER(cuMemHostAlloc, reinterpret_cast<void**>(&stage.memory), stage.bytes, 0);
    DRIVER(cuEventCreate, &stage.read, CU_EVENT_DISABLE_TIMING);
    return stage;
  }

  void release_after(const Stage& stage, CUstream stream) {
    DRIVER(cuEventRecord, stage.read, stream);
    const std::lock_guard lock(mutex_);
    used_[stage.bytes].push_back(stage);
  }

 private:
  static constexpr size_t LEAST_BYTES = 1 << 14;

  explicit Stages(int device) : context_(primary_context(device)) {}

  const CUcontext context_;
  std::mutex mutex_;
  std::map<size_t, std::deque<Stage>> used_;  // by size, and the oldest first
};

struct Span {
  char* first;
  size_t bytes;
  int device;  // or HOST
};
constexpr int HOST = -1;

Span span_of(ffi::AnyView given) {
  const DLTensor& tensor = *given.cast<DLTensor*>();
  const DLDeviceType type = tensor.device.device_type;
  const size_t bytes = ffi::GetDataSize(tensor);
  if ((bytes && !ffi::IsContiguous(tensor)) || (type != kDLCPU && type != kDLCUDAHost && type != kDLCUDA)) {
    TVM_FFI_THROW(TypeError) << "a copy takes contiguous tensors on the host or on a CUDA device";
  }
  const int device = type == kDLCUDA ? tensor.device.device_id : HOST;
  return {static_cast<char*>(tensor.data) + tensor.byte_offset, bytes, device};
}

struct Piece {
  char* target;
  size_t offset, bytes;  // in the source
};

void copy_to_device(int device, const Span& source, size_t reach, const std::vector<Piece>& pieces) {
  Stages& stages = Stages::of(device);
  const ContextScope context(callers_context(device, stages.context()));
  const auto stream = static_cast<CUstream>(TVMFFIEnvGetStream(kDLCUDA, device));
  const auto on_device = [](const char* address) { return reinterpret_cast<CUdeviceptr>(address); };
  if (source.device == device) {
    for (const auto& [target, offset, bytes] : pieces) {
      DRIVER(cuMemcpyDtoDAsync, on_device(target), on_device(source.first + offset), bytes, stream);
    }
    return;
  }
  const Stage stage = stages.take(reach);
  std::memcpy(stage.memory, source.first, reach);
  for (const auto& [target, offset, bytes] : pieces) {
    DRIVER(cuMemcpyHtoDAsync, on_device(target), stage.memory + offset, bytes, stream);
  }
  stages.release_after(stage, stream);
}

// copy(*(target, offset, bytes), source) starts each target with so many bytes from that offset of the source, in the
// order of the targets' framework's current stream. The source is bytes or a tensor, and may change at once.
void copy(ffi::PackedArgs args) {
  if (args.size() < 4 || args.size() % 3 != 1) TVM_FFI_THROW(TypeError) << "a copy takes triples and a source";
  const ffi::AnyView given = args[args.size() - 1];
  const std::optional<ffi::Bytes> text = given.try_cast<ffi::Bytes>();
  const Span source = text ? Span{const_cast<char*>(text->data()), text->size(), HOST} : span_of(given);
  const int device = span_of(args[0]).device;

  std::vector<Piece> pieces;
  size_t reach = 0;
  for (int i = 0; i + 1 < args.size(); i += 3) {
    const Span target = span_of(args[i]);
    const size_t offset = args[i + 1].cast<int64_t>(), bytes = args[i + 2].cast<int64_t>();
    if (bytes > target.bytes || offset > source.bytes || bytes > source.bytes - offset) {
      TVM_FFI_THROW(ValueError) << "a copy of " << bytes << " bytes does not fit its source or its target";
    }
    if (target.device != device || (source.device != HOST && source.device != device)) {
      TVM_FFI_THROW(ValueError) << "a copy's targets must share a device, and its source be there or on the host";
    }
    const char* const first = source.first + offset;
    if (!bytes || target.first == first) continue;
    if (target.first < first + bytes && first < target.first + bytes) {
      TVM_FFI_THROW(ValueError) << "A tensor overlaps the buffer that it is copied to. Pass a clone of it.";
    }
    pieces.push_back({target.first, offset, bytes});
    reach = std::max(reach, offset + bytes);
  }
  if (device == HOST) {
    for (const auto& [target, offset, bytes] : pieces) std::memcpy(target, source.first + offset, bytes);
  } else if (!pieces.empty()) {
    copy_to_device(device, source, reach, pieces);
  }
}

}  // namespace
}  // namespace jitattn

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_copy(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny*) {
  TVM_FFI_SAFE_CALL_BEGIN();
  jitattn::copy(tvm::ffi::PackedArgs(reinterpret_cast<const tvm::ffi::AnyView*>(args), count));
  TVM_FFI_SAFE_CALL_END();
}
