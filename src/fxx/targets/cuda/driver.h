// The few functions of NVIDIA's driver and of NVRTC that fxx calls. They are looked up in the
// libraries that torch has loaded, so no CUDA toolkit is needed to build.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

namespace fxx::cuda {

/// A stream, a module or the like. Addresses on the device are passed as pointers too.
using Handle = void*;

enum class Library : uint8_t { Driver, Nvrtc };

void* find_symbol(Library library, const char* name);
[[noreturn]] void fail(Library library, const char* name, int status);

template <Library kLibrary, class... Parameters>
class Function {
 public:
  Function(const char* name)  // NOLINT(google-explicit-constructor)
      : name_(name),
        address_(reinterpret_cast<int (*)(Parameters...)>(find_symbol(kLibrary, name))) {}

  void operator()(Parameters... arguments) const {
    if (const int status = address_(arguments...); status != 0) fail(kLibrary, name_, status);
  }
  bool succeeds(Parameters... arguments) const { return address_(arguments...) == 0; }

 private:
  const char* name_;
  int (*address_)(Parameters...);
};

enum class CaptureStatus : int { None, Active, Invalidated };  // NOLINT(performance-enum-size)

struct Driver {
  template <class... Parameters>
  using F = Function<Library::Driver, Parameters...>;

  F<Handle*> current_context = "cuCtxGetCurrent";
  F<Handle> set_context = "cuCtxSetCurrent";
  F<Handle*, int> primary_context = "cuDevicePrimaryCtxRetain";
  F<int*, int, int> device_attribute = "cuDeviceGetAttribute";
  F<Handle*, const void*> load_module = "cuModuleLoadData";
  F<Handle*, Handle, const char*> find_kernel = "cuModuleGetFunction";
  F<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**,
    void**>
      launch = "cuLaunchKernel";
  F<Handle, void (*)(void*), void*> launch_on_host = "cuLaunchHostFunc";
  F<void*, const void*, size_t, Handle> copy = "cuMemcpyDtoDAsync_v2";
  F<Handle*, unsigned> create_stream = "cuStreamCreate";
  F<Handle> synchronize = "cuStreamSynchronize";
  F<Handle, CaptureStatus*> capture_status = "cuStreamIsCapturing";
  F<Handle, int> begin_capture = "cuStreamBeginCapture_v2";
  F<Handle, Handle*> end_capture = "cuStreamEndCapture";
  F<Handle> destroy_graph = "cuGraphDestroy";
};

const Driver& driver();

/// Whether it is one of NVIDIA's. ROCm's devices go by the same name.
bool is_gpu(c10::Device device);
/// The device that `"cuda"` stands for on this thread.
c10::Device current_device();
c10::Stream current_stream(c10::Device device);
/// The same for the driver, which this thread may call from then on. The device must be current.
Handle driver_stream(c10::Device device);
CaptureStatus capture_status(Handle stream);
/// Whether work on the device's current stream goes into a CUDA graph, and is not done now.
bool is_capturing(c10::Device device);

/// From torch's allocator, for the current stream.
c10::Storage allocate(size_t bytes);
/// Keeps the allocator from reusing this memory before the current stream is done with it.
void use_on_current_stream(const c10::Storage& storage);

}  // namespace fxx::cuda
