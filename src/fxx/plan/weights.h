// Constants in the form that a kernel wants, shared by the plans of one program.
#pragma once

#include <c10/util/FunctionRef.h>

#include <map>

#include "fxx/plan/layout.h"

namespace fxx::plan {

class Weights {
 public:
  /// What `make` gives. It must depend only on `sources`, of which some may be undefined, and on
  /// what `form` says.
  at::Tensor derived(std::string form, std::vector<at::Tensor> sources,
                     c10::function_ref<at::Tensor()> make);
  /// Forgets those that no plan holds.
  void trim();

 private:
  struct Entry {
    at::Tensor tensor;
    std::vector<at::Tensor> sources;  ///< So that their addresses stay theirs.
  };
  std::map<std::pair<std::string, std::vector<int64_t>>, Entry> entries_;
};

}  // namespace fxx::plan
