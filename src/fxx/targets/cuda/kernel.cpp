#include "fxx/targets/cuda/kernel.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>

#include <cstring>
#include <future>
#include <map>

namespace fxx::cuda {
namespace {

struct Nvrtc {
  template <class... Parameters>
  using F = Function<Library::Nvrtc, Parameters...>;

  F<Handle*, const char*, const char*, int, const char**, const char**> create =
      "nvrtcCreateProgram";
  F<Handle*> destroy = "nvrtcDestroyProgram";
  F<Handle, int, const char* const*> compile = "nvrtcCompileProgram";
  F<Handle, size_t*> log_size = "nvrtcGetProgramLogSize";
  F<Handle, char*> log = "nvrtcGetProgramLog";
  F<Handle, size_t*> binary_size = "nvrtcGetCUBINSize";
  F<Handle, char*> binary = "nvrtcGetCUBIN";
};

std::string compile(const std::string& text, int capability) {
  static const Nvrtc nvrtc;
  Handle program = nullptr;
  nvrtc.create(&program, text.c_str(), nullptr, 0, nullptr, nullptr);
  const auto destroy = c10::make_scope_exit([&] { nvrtc.destroy.succeeds(&program); });
  const auto read = [&](const auto& measure, const auto& get) {
    size_t size = 0;
    measure(program, &size);
    std::string bytes(size, '\0');
    get(program, bytes.data());
    return bytes;
  };
  const std::string architecture = c10::str("--gpu-architecture=sm_", capability);
  // Only a fused multiply-add that the code asks for, so that rounding is eager's.
  const std::array options = {architecture.c_str(), "--fmad=false", "-default-device"};
  TORCH_CHECK(nvrtc.compile.succeeds(program, options.size(), options.data()),
              "NVRTC has failed: ", read(nvrtc.log_size, nvrtc.log).c_str());
  return read(nvrtc.binary_size, nvrtc.binary);
}

int capability_of(c10::Device device) {
  constexpr int kMajor = 75;
  constexpr int kMinor = 76;
  int major = 0;
  int minor = 0;
  driver().device_attribute(&major, kMajor, device.index());
  driver().device_attribute(&minor, kMinor, device.index());
  return (10 * major) + minor;
}

}  // namespace

void Kernel::launch(kernels::Buffers buffers, Handle stream) const {
  c10::SmallVector<std::byte*, 32> words;
  for (const auto& access : task.accesses)
    words.push_back(buffers[access.place.buffer] +
                    (access.place.offset * c10::elementSize(access.dtype)));
  words.resize(words.size() + ((source.numbers.size() + 1) / 2));
  std::memcpy(static_cast<void*>(&words[task.accesses.size()]), source.numbers.data(),
              source.numbers.size() * sizeof(uint32_t));
  void* parameter = static_cast<void*>(words.data());
  driver().launch(function, source.blocks, 1, 1, source.threads[0], source.threads[1], 1, 0, stream,
                  &parameter, nullptr);
}

std::vector<Kernel> make_kernels(std::vector<kernels::Elementwise> tasks) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<std::pair<c10::DeviceIndex, std::string>, Handle>;
  const c10::Device device = current_device();
  driver_stream(device);
  const std::scoped_lock lock(mutex);

  std::vector<Kernel> made;
  std::map<std::string, std::future<std::string>> binaries;
  for (kernels::Elementwise& task : tasks) {
    Source source = write_source(task);
    if (!loaded.contains({device.index(), source.text}) && !binaries.contains(source.text))
      binaries[source.text] =
          std::async(std::launch::async, compile, source.text, capability_of(device));
    made.push_back({std::move(task), std::move(source)});
  }
  for (auto& [text, binary] : binaries) {
    Handle module = nullptr;
    Handle function = nullptr;
    driver().load_module(&module, binary.get().data());
    driver().find_kernel(&function, module, kKernelName);
    loaded[{device.index(), text}] = function;
  }
  for (Kernel& kernel : made)
    kernel.function = loaded.at({device.index(), std::move(kernel.source.text)});
  return made;
}

}  // namespace fxx::cuda
