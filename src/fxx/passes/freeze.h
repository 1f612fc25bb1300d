// Turns a program into one for inference, whose weights are constants.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "fxx/record/program.h"

namespace fxx {

class Host;

struct Frozen {
  Program program;
  std::vector<at::Tensor> state;  ///< One for each input that is state. No one else holds them.
  /// If so, only the values of its tensors matter to the graph, and it can be planned.
  bool is_optimized = false;
  /// An optimized form that holds only for the example's layouts, and for arguments that share no
  /// memory. It shares the state.
  std::shared_ptr<const Frozen> special_case;
};

/// Makes the program functional, and then does ahead of time all that its weights allow. One that
/// cannot be made so stays as it is. Its variants share their weights. Those of `state`
/// that anything else holds are copied, and left alone.
Frozen freeze(const Program& program, std::vector<at::Tensor> state, Host& language);

}  // namespace fxx
