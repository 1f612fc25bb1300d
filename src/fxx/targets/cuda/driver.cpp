#include "fxx/targets/cuda/driver.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

namespace fxx::cuda {

void* find_symbol(Library library, const char* name) {
  const std::string file =
      library == Library::Driver
          ? "libcuda.so.1"
          : c10::str("libnvrtc.so.", at::detail::getCUDAHooks().versionCUDART() / 1000);
  void* handle = dlopen(file.c_str(), RTLD_LAZY);
  void* symbol = handle != nullptr ? dlsym(handle, name) : nullptr;
  TORCH_CHECK(symbol != nullptr, "there is no ", file, " with ", name);
  return symbol;
}

void fail(Library library, const char* name, int status) {
  const char* text = "an unknown error";
  if (library == Library::Driver) {
    Driver::F<int, const char**>("cuGetErrorString")(status, &text);
  } else {
    text =
        reinterpret_cast<const char* (*)(int)>(find_symbol(library, "nvrtcGetErrorString"))(status);
  }
  TORCH_CHECK(false, "CUDA error in ", name, ": ", text);
}

const Driver& driver() {
  static const Driver functions;
  return functions;
}

bool is_gpu(c10::Device device) {
  return device.is_cuda() && !at::detail::getCUDAHooks().hasROCM();
}

c10::Device current_device() { return c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice(); }

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device);
}

Handle driver_stream(c10::Device device) {
  // A thread that has not called CUDA's runtime yet has no context.
  Handle context = nullptr;
  driver().current_context(&context);
  if (context == nullptr) {
    driver().primary_context(&context, device.index());
    driver().set_context(context);
  }
  return current_stream(device).native_handle();
}

CaptureStatus capture_status(Handle stream) {
  CaptureStatus status = CaptureStatus::None;
  if (stream != nullptr) driver().capture_status(stream, &status);  // Never the default stream.
  return status;
}

bool is_capturing(c10::Device device) {
  return is_gpu(device) &&
         capture_status(current_stream(device).native_handle()) != CaptureStatus::None;
}

c10::Storage allocate(size_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
          at::detail::getCUDAHooks().getCUDADeviceAllocator(), /*resizable=*/true};
}

void use_on_current_stream(const c10::Storage& storage) {
  c10::impl::VirtualGuardImpl(c10::kCUDA)
      .recordDataPtrOnStream(storage.data_ptr(), current_stream(storage.device()));
}

}  // namespace fxx::cuda
