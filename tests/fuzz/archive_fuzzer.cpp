// Any bytes must give a package or an `archive::Error`. Text is read as `model.json` alone, since
// few mutations of a zip file get past its directory.
#include "fxx/archive/package.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace fxx::archive;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  try {
    const Package package =
        bytes.starts_with('{') ? read_model(bytes) : read(Source::memory(bytes));
    for (const at::Tensor& tensor : package.state) {
      if (tensor.is_cpu() && tensor.numel() < 1024) tensor.detach().clone();
    }
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
