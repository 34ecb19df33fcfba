// Loads binaries, and runs a call's launches, filling the holes in their argument blocks from the call's tensors.
// The structs that arrive as bytes are packed in jitattn/runtime/kernel.py.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <cstring>
#include <mutex>

#include "counters.h"
#include "driver.h"
#include "noted.h"

namespace jitattn {
namespace {

namespace ffi = tvm::ffi;

constexpr size_t MOST_BLOCK_BYTES = 4096;
constexpr int FIRST_DRIVER_TO_CAPTURE_OVERLAP = 12030;

// A place in the argument block that is filled in at each launch.
struct Hole {
  enum Kind : int32_t { POINTER, TENSOR_MAP, COUNTERS } kind;
  int32_t offset;
  int32_t tensor;  // its position among the launch's tensors
};

// What a tensor map's hole holds until the map is encoded over it.
struct MapDescription {
  uint64_t sizes[5];
  uint64_t byte_strides[4];
  uint32_t box[5];
  uint32_t rank, item_bytes, swizzle_bytes;
};
static_assert(sizeof(MapDescription) <= sizeof(CUtensorMap));

// Never freed, and its library never unloaded: a captured graph may still launch it.
struct Kernel {
  int device;
  CUcontext primary;
  CUkernel handle;  // unlike a CUfunction it serves every context, green ones too
  unsigned threads, shared_bytes;
  bool takes_one_struct;
  Counters* counters;
};

// Its holes follow it, then its argument block, and then the next launch.
struct Launch {
  const Kernel* kernel;
  uint32_t grid[3];
  uint32_t overlaps_predecessor;  // the kernel itself waits for the one before it (programmatic dependent launch)
  uint32_t holes, block_bytes;
};

int64_t load(ffi::Bytes binary, ffi::String entry, int device, int threads, int shared_bytes, bool takes_one_struct) {
  const CUcontext primary = primary_context(device);
  const ContextScope context(primary);
  const RelaxedCaptureScope relaxed;
  CUdevice device_handle;
  CUlibrary library;
  CUkernel handle;
  CUfunction loaded;
  DRIVER(cuDeviceGet, &device_handle, device);
  DRIVER(cuLibraryLoadData, &library, binary.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  DRIVER(cuLibraryGetKernel, &handle, library, entry.c_str());
  DRIVER(cuKernelGetFunction, &loaded, handle);  // or it would load, and might fail, only at its first launch
  DRIVER(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes, handle, device_handle);
  return reinterpret_cast<int64_t>(new Kernel{device, primary, handle, unsigned(threads), unsigned(shared_bytes),
                                              takes_one_struct, &Counters::of(primary)});
}

bool driver_captures_overlap() {
  static const bool answer = [] {
    int version;
    DRIVER(cuDriverGetVersion, &version);
    return version >= FIRST_DRIVER_TO_CAPTURE_OVERLAP;
  }();
  return answer;
}

template <class T> T take(const char*& next) {
  T value;
  std::memcpy(&value, next, sizeof value);
  next += sizeof value;
  return value;
}

char* address_of(ffi::PackedArgs tensors, int position) {
  if (position >= tensors.size()) TVM_FFI_THROW(TypeError) << "the launch lacks tensor " << position;
  const ffi::AnyView tensor = tensors[position];
  if (tensor == nullptr) return nullptr;
  const DLTensor* const view = tensor.cast<DLTensor*>();
  return static_cast<char*>(view->data) + view->byte_offset;
}

CUtensorMapSwizzle swizzle_of(uint32_t bytes) {
  switch (bytes) {
    case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
    case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
    default: return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

void encode_tensor_map(char* hole, char* address) {
  MapDescription map;
  std::memcpy(&map, hole, sizeof map);
  const uint32_t element_strides[5] = {1, 1, 1, 1, 1};
  const auto type = map.item_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : map.item_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                          : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  DRIVER(cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap*>(hole), type, map.rank, address, map.sizes,
         map.byte_strides, map.box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(map.swizzle_bytes),
         CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

template <class Addresses> void fill(const Hole& hole, char* block, const Addresses& addresses, CUdeviceptr counters) {
  char* const place = block + hole.offset;
  if (hole.kind == Hole::COUNTERS) return void(std::memcpy(place, &counters, sizeof counters));
  char* const address = addresses(hole.tensor);
  if (hole.kind == Hole::TENSOR_MAP) encode_tensor_map(place, address);
  else std::memcpy(place, &address, sizeof address);
}

void enqueue(const Launch& launch, char* block, CUstream stream, bool may_overlap) {
  const Kernel& kernel = *launch.kernel;
  CUlaunchAttribute overlap{};
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes = launch.overlaps_predecessor && may_overlap;
  const CUlaunchConfig config{launch.grid[0],      launch.grid[1], launch.grid[2], kernel.threads, 1, 1,
                              kernel.shared_bytes, stream,         &overlap,       attributes};

  // Many arguments go as one buffer, which the driver copies faster. A struct may be aligned beyond a buffer's start.
  size_t block_bytes = launch.block_bytes;
  void* one_struct[] = {block};
  void* buffer[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, block, CU_LAUNCH_PARAM_BUFFER_SIZE, &block_bytes,
                    CU_LAUNCH_PARAM_END};
  const auto function = reinterpret_cast<CUfunction>(kernel.handle);
  if (kernel.takes_one_struct) DRIVER(cuLaunchKernelEx, &config, function, one_struct, nullptr);
  else DRIVER(cuLaunchKernelEx, &config, function, nullptr, buffer);
}

// One or more launches on one device. The stream is the current one of the framework whose tensors the caller got.
template <class Addresses> void enqueue_all(const ffi::Bytes& launches, const Addresses& addresses) {
  const char *next = launches.data(), *const end = next + launches.size(), *first = next;
  if (launches.size() < sizeof(Launch)) TVM_FFI_THROW(ValueError) << "there is no launch";
  const Kernel& any = *take<Launch>(first).kernel;

  const ContextScope context(callers_context(any.device, any.primary));
  const auto stream = static_cast<CUstream>(TVMFFIEnvGetStream(kDLCUDA, any.device));
  const auto [slot, capturing] = any.counters->slot_for(stream);
  const bool may_overlap = !capturing || driver_captures_overlap();
  const std::lock_guard lock(slot->enqueuing);
  while (next < end) {
    const auto launch = take<Launch>(next);
    if (launch.block_bytes > MOST_BLOCK_BYTES) TVM_FFI_THROW(ValueError) << "bad argument block";
    alignas(128) char block[MOST_BLOCK_BYTES];
    std::memcpy(block, next + launch.holes * sizeof(Hole), launch.block_bytes);
    for (uint32_t i = 0; i < launch.holes; i++) fill(take<Hole>(next), block, addresses, slot->words);
    next += launch.block_bytes;
    enqueue(launch, block, stream, may_overlap);
  }
}

// launch(launches, *tensors)
void launch(ffi::PackedArgs args) {
  enqueue_all(args[0].cast<ffi::Bytes>(), [&](int position) { return address_of(args.Slice(1), position); });
}

// relaunch(ticket, launches, places, *tensors) takes each of the launches' tensors from its place, a byte, among the
// noted arguments followed by `tensors`. There must be one of those, for its stream. False if the note is gone.
bool relaunch(ffi::PackedArgs args) {
  if (args.size() < 4) TVM_FFI_THROW(TypeError) << "there is no tensor to give the stream";
  const Noted& own = noted;
  if (args[0].cast<int64_t>() != own.ticket) return false;
  const auto places = args[2].cast<ffi::Bytes>();
  enqueue_all(args[1].cast<ffi::Bytes>(), [&](size_t position) {
    if (position >= places.size()) TVM_FFI_THROW(TypeError) << "the launch lacks tensor " << position;
    const int place = uint8_t(places.data()[position]);
    return place < own.count ? own.addresses[place] : address_of(args.Slice(3), place - own.count);
  });
  return true;
}

}  // namespace
}  // namespace jitattn

TVM_FFI_DLL_EXPORT_TYPED_FUNC(load, jitattn::load);

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_launch(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny*) {
  TVM_FFI_SAFE_CALL_BEGIN();
  jitattn::launch(tvm::ffi::PackedArgs(reinterpret_cast<const tvm::ffi::AnyView*>(args), count));
  TVM_FFI_SAFE_CALL_END();
}

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_relaunch(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  const tvm::ffi::PackedArgs packed(reinterpret_cast<const tvm::ffi::AnyView*>(args), count);
  *reinterpret_cast<tvm::ffi::Any*>(result) = jitattn::relaunch(packed);
  TVM_FFI_SAFE_CALL_END();
}
