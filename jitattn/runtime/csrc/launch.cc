// Loads a binary, and launches it on an argument block whose holes are filled in from the call's tensors.
// The structs that arrive as bytes are packed in jitattn/runtime/kernel.py.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <cstring>
#include <memory>
#include <vector>

#include "counters.h"
#include "driver.h"

namespace jitattn {
namespace {

namespace ffi = tvm::ffi;

constexpr size_t MOST_BLOCK_BYTES = 4096;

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

// Comes before the argument block.
struct Geometry {
  uint32_t grid[3];
  uint32_t cluster_y;
  uint32_t overlaps_predecessor;  // the kernel itself waits for the one before it (programmatic dependent launch)
};

// Never freed, and its module never unloaded: a captured graph may still launch it.
struct Kernel {
  int device;
  CUcontext context;
  CUfunction function;
  unsigned threads, shared_bytes;
  bool takes_one_struct;
  std::vector<Hole> holes;
  Counters* counters = nullptr;
};

int64_t load(ffi::Bytes binary, ffi::String entry, int device, int threads, int shared_bytes,
             ffi::Array<int64_t> argument_offsets, ffi::Bytes holes) {
  auto kernel = std::make_unique<Kernel>();
  kernel->device = device;
  kernel->threads = threads;
  kernel->shared_bytes = shared_bytes;
  kernel->takes_one_struct = argument_offsets.size() == 1;
  kernel->holes.resize(holes.size() / sizeof(Hole));
  std::memcpy(kernel->holes.data(), holes.data(), kernel->holes.size() * sizeof(Hole));

  CUdevice handle;
  DRIVER(cuInit, 0);
  DRIVER(cuDeviceGet, &handle, device);
  DRIVER(cuDevicePrimaryCtxRetain, &kernel->context, handle);
  const ContextScope context(kernel->context);
  const RelaxedCaptureScope relaxed;
  CUmodule module;
  DRIVER(cuModuleLoadData, &module, binary.data());
  DRIVER(cuModuleGetFunction, &kernel->function, module, entry.c_str());
  DRIVER(cuFuncSetAttribute, kernel->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
  for (const Hole& hole : kernel->holes) {
    if (hole.kind == Hole::COUNTERS) kernel->counters = &Counters::of(kernel->context);
  }
  return reinterpret_cast<int64_t>(kernel.release());
}

char* address_of(ffi::AnyView tensor) {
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

void fill_holes(const Kernel& kernel, char* block, ffi::PackedArgs tensors, CUstream stream) {
  for (const Hole& hole : kernel.holes) {
    char* const place = block + hole.offset;
    if (hole.kind == Hole::COUNTERS) {
      const CUdeviceptr slot = kernel.counters->slot_for(stream);
      std::memcpy(place, &slot, sizeof slot);
      continue;
    }
    if (hole.tensor >= tensors.size()) TVM_FFI_THROW(TypeError) << "the launch lacks tensor " << hole.tensor;
    char* const address = address_of(tensors[hole.tensor]);
    if (hole.kind == Hole::TENSOR_MAP) encode_tensor_map(place, address);
    else std::memcpy(place, &address, sizeof address);
  }
}

// launch(kernel, geometry and argument block, *tensors). The stream is the tensors' framework's current one.
void launch(ffi::PackedArgs args) {
  const Kernel& kernel = *reinterpret_cast<const Kernel*>(args[0].cast<int64_t>());
  const auto packed = args[1].cast<ffi::Bytes>();
  size_t block_bytes = packed.size() - sizeof(Geometry);
  if (block_bytes > MOST_BLOCK_BYTES) TVM_FFI_THROW(ValueError) << "bad argument block";
  Geometry geometry;
  alignas(128) char block[MOST_BLOCK_BYTES];
  std::memcpy(&geometry, packed.data(), sizeof geometry);
  std::memcpy(block, packed.data() + sizeof geometry, block_bytes);

  const ContextScope context(kernel.context);
  const auto stream = static_cast<CUstream>(TVMFFIEnvGetStream(kDLCUDA, kernel.device));
  fill_holes(kernel, block, args.Slice(2), stream);

  CUlaunchAttribute attributes[2];
  unsigned count = 0;
  if (geometry.cluster_y > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {1, geometry.cluster_y, 1};
  }
  if (geometry.overlaps_predecessor) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  const CUlaunchConfig config{geometry.grid[0],    geometry.grid[1], geometry.grid[2], kernel.threads, 1, 1,
                              kernel.shared_bytes, stream,           attributes,       count};
  // Many arguments go as one buffer, which the driver copies faster. A struct may be aligned beyond a buffer's start.
  void* one_struct[] = {block};
  void* buffer[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, block, CU_LAUNCH_PARAM_BUFFER_SIZE, &block_bytes,
                    CU_LAUNCH_PARAM_END};
  if (kernel.takes_one_struct) DRIVER(cuLaunchKernelEx, &config, kernel.function, one_struct, nullptr);
  else DRIVER(cuLaunchKernelEx, &config, kernel.function, nullptr, buffer);
}

}  // namespace
}  // namespace jitattn

TVM_FFI_DLL_EXPORT_TYPED_FUNC(load, jitattn::load);

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_launch(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny*) {
  TVM_FFI_SAFE_CALL_BEGIN();
  jitattn::launch(tvm::ffi::PackedArgs(reinterpret_cast<const tvm::ffi::AnyView*>(args), count));
  TVM_FFI_SAFE_CALL_END();
}
