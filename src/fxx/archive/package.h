// PyTorch's `.pt2` format: a zip file with the program as JSON, and its tensors as raw bytes.
//
// What PyTorch has no field for goes under keys named `fxx`, which its reader passes over. Nothing
// from a file is ever unpickled or evaluated here.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>

#include "fxx/archive/source.h"
#include "fxx/record/program.h"

namespace fxx::archive {

/// The containers around the leaves of a call's arguments and result, as PyTorch's JSON for them.
struct CallFormat {
  std::string arguments;
  std::string result;
};

struct Package {
  Program program;
  std::vector<at::Tensor> state;  ///< One for each input that is state.
  CallFormat format;
  std::vector<std::string> argument_names;
  std::map<size_t, CallFormat> preserved;  ///< By the index of the call.
  std::string example_inputs;              ///< What `torch.save` made of them, or nothing.
  std::map<std::string, std::string> extra_files;
};

/// Whether a tensor has the shape and the dtype that the graph has for it.
bool is_as_recorded(const at::Tensor& tensor, const Program::Input& input);

using Sink = std::function<void(std::string_view)>;
/// Refuses what `read` could not read.
void write(const Package& package, const Sink& sink);
/// The tensors have memory of their own, unless `source` is mapped.
Package read(const Source& source);

/// The same for `model.json` alone, which has all but the tensors, the examples and extra files.
std::string write_model(const Package& package);
Package read_model(std::string_view text);

}  // namespace fxx::archive
