// The CUDA driver, opened at its first use, and scopes that keep its per-thread state as the caller left it.
#pragma once
#include <cuda.h>
#include <dlfcn.h>
#include <tvm/ffi/error.h>

namespace jitattn {

inline void* driver_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) TVM_FFI_THROW(JitAttnLaunchError) << "libcuda.so.1 cannot be opened. Install the NVIDIA driver.";
  void* const symbol = dlsym(library, name);
  if (!symbol) TVM_FFI_THROW(JitAttnLaunchError) << "The NVIDIA driver has no " << name << ". Install 525 or later.";
  return symbol;
}

// cuda.h renames some calls by macro (cuMemAlloc is cuMemAlloc_v2), so a name is expanded before it is quoted.
#define JITATTN_QUOTE(name) #name
#define DRIVER_FUNCTION(name)                                                                                      \
  ([] {                                                                                                            \
    static const auto function = reinterpret_cast<decltype(&name)>(::jitattn::driver_symbol(JITATTN_QUOTE(name))); \
    return function;                                                                                               \
  }())
#define DRIVER(name, ...) ::jitattn::check(DRIVER_FUNCTION(name)(__VA_ARGS__), #name)

inline void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char *name = "an unknown error", *meaning = "no description";
  DRIVER_FUNCTION(cuGetErrorName)(result, &name);
  DRIVER_FUNCTION(cuGetErrorString)(result, &meaning);
  TVM_FFI_THROW(JitAttnLaunchError) << call << " gave " << (name ? name : "an unknown error") << ": "
                                    << (meaning ? meaning : "no description");
}

// Retained for good: kernels, counters and pinned memory live in it.
inline CUcontext primary_context(int device) {
  CUdevice handle;
  CUcontext context;
  DRIVER(cuInit, 0);
  DRIVER(cuDeviceGet, &handle, device);
  DRIVER(cuDevicePrimaryCtxRetain, &context, handle);
  return context;
}

// The context in which the caller would enqueue work for a device. The null stream is the current context's, so a green
// one must stay current. But the tensors' device need not be the current one, and a new thread has no context.
inline CUcontext callers_context(int device, CUcontext primary) {
  CUcontext current;
  DRIVER(cuCtxGetCurrent, &current);
  if (current == primary || !current) return primary;
  CUdevice currents_device, wanted;
  DRIVER(cuCtxGetDevice, &currents_device);
  DRIVER(cuDeviceGet, &wanted, device);
  return currents_device == wanted ? current : primary;
}

class ContextScope {
 public:
  explicit ContextScope(CUcontext wanted) {
    CUcontext current;
    DRIVER(cuCtxGetCurrent, &current);
    pushed_ = current != wanted;
    if (pushed_) DRIVER(cuCtxPushCurrent, wanted);
  }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    CUcontext popped;
    if (pushed_) DRIVER_FUNCTION(cuCtxPopCurrent)(&popped);
  }

 private:
  bool pushed_;
};

// Lets this thread load and allocate while a graph is being captured, which would otherwise spoil the graph.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { DRIVER(cuThreadExchangeStreamCaptureMode, &mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { DRIVER_FUNCTION(cuThreadExchangeStreamCaptureMode)(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace jitattn
