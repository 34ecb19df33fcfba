// As much of libcuda.so.1 as loading and launching need. It runs nothing, and notes each launch.
#include <stdint.h>
#include <unistd.h>

// A context is a number: 100 * (device + 1) for the primary one, and a little more for another on that device.
using Context = uintptr_t;

struct Attribute {
  int id;
  alignas(8) int value;
};

struct Config {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const Attribute* attributes;
  unsigned attribute_count;
};

struct Note {
  int tag, context, is_programmatic;
};

constexpr int PROGRAMMATIC_STREAM_SERIALIZATION = 6, MOST_NOTES = 1024, INVALID_CONTEXT = 201;

static thread_local Context contexts[8];  // a stack, with no context at its bottom
static thread_local int top;

template <class To, class Value> static int give(To* to, Value value) {
  *to = value;
  return 0;
}

extern "C" {

int driver_version, capturing, note_count;
Note notes[MOST_NOTES];

int cuDriverGetVersion(int* version) { return give(version, driver_version); }
int cuDeviceGet(int* device, int index) { return give(device, index); }
int cuDevicePrimaryCtxRetain(Context* context, int device) { return give(context, 100 * (device + 1)); }
int cuCtxGetCurrent(Context* context) { return give(context, contexts[top]); }
int cuCtxGetDevice(int* device) { return top ? give(device, contexts[top] / 100 - 1) : INVALID_CONTEXT; }
int cuCtxPushCurrent_v2(Context context) { return give(&contexts[++top], context); }
int cuCtxPopCurrent_v2(Context* context) { return top ? give(context, contexts[top--]) : INVALID_CONTEXT; }
int cuStreamGetCaptureInfo_v2(void*, int* status) { return give(status, capturing); }

// The argument block starts with the launch's tag.
int cuLaunchKernelEx(const Config* config, void*, const int** parameters) {
  const Attribute* const first = config->attribute_count ? config->attributes : nullptr;
  const bool is_programmatic = first && first->id == PROGRAMMATIC_STREAM_SERIALIZATION && first->value;
  notes[__atomic_fetch_add(&note_count, 1, __ATOMIC_RELAXED)] = {*parameters[0], int(contexts[top]), is_programmatic};
  usleep(500);  // room for another thread's launch
  return 0;
}

#define SUCCEEDS(name) \
  int name() { return 0; }

SUCCEEDS(cuInit)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuLibraryLoadData)
SUCCEEDS(cuLibraryGetKernel)
SUCCEEDS(cuKernelGetFunction)
SUCCEEDS(cuKernelSetAttribute)
SUCCEEDS(cuMemAlloc_v2)
SUCCEEDS(cuMemsetD8Async)
SUCCEEDS(cuStreamCreate)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamGetId)
SUCCEEDS(cuUserObjectCreate)
SUCCEEDS(cuGraphRetainUserObject)
}
