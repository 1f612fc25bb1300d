// PyTorch's `.pt2` format: a zip file with the program as JSON, and its tensors as raw bytes.
//
// What PyTorch has no field for goes under keys named `fxx`, which its reader passes over. Nothing
// from a file is ever unpickled or evaluated here.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <span>

#include "fxx/record/flat_program.h"

namespace fxx::archive {

/// The file is not one that can be read. The message gives the cause.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(const Parts&... parts) : std::runtime_error(c10::str(parts...)) {}
};

/// The containers around the leaves of a call's arguments and result, as PyTorch's JSON for them.
struct CallFormat {
  std::string arguments;
  std::string result;
};

struct Package {
  FlatProgram program;
  std::vector<at::Tensor> state;  ///< One for each input that is state.
  CallFormat format;
  std::vector<std::string> argument_names;
  std::map<size_t, CallFormat> preserved;  ///< By the index of the call.
  std::string example_inputs;              ///< What `torch.save` made of them, or nothing.
  std::map<std::string, std::string> extra_files;
};

using Sink = std::function<void(std::string_view)>;
void write(const Package& package, const Sink& sink);

/// Memory that stays valid, and may be written to, as long as someone holds `owner`.
struct Bytes {
  std::span<char> span;
  std::shared_ptr<void> owner;

  /// Writes stay in this process.
  static Bytes map(const std::string& path);
  static Bytes copy(std::string_view data);
};
/// The tensors share the memory of `file`.
Package read(const Bytes& file);

/// The same for `model.json` alone, which has all but the tensors, the examples and extra files.
std::string write_model(const Package& package);
Package read_model(std::string_view text);

}  // namespace fxx::archive
