// What the words on the command line mean for the inputs and outputs of a model.
#pragma once

#include "fxx/fxx.h"

namespace fxx::cli {

NamedValues read_inputs(const std::vector<Port>& ports, const std::vector<std::string>& words);
/// Tensors with the example's sizes: random floats, and otherwise ones.
NamedValues make_up_inputs(const std::vector<Port>& ports);

/// Where the outputs go. A mistake throws `UsageError` before anything has run.
class Outputs {
 public:
  Outputs(const std::vector<Port>& ports, const std::vector<std::string>& words);

  /// Replaces no file unless all could be written.
  void write(const Values& results) const;

 private:
  struct File {
    std::filesystem::path path;
    std::vector<size_t> outputs;
  };
  const std::vector<Port>& ports_;
  std::vector<File> files_;
};

}  // namespace fxx::cli
