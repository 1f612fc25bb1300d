// What matters to the graph of a Python program, but never reaches the dispatcher.
#pragma once

#include "fxx/record/recorder.h"

namespace fxx {

/// While this lives, such calls of PyTorch are recorded or refused on a thread that records, and
/// work as usual on any other. There can be one at a time.
class Interceptors {
 public:
  Interceptors();
  Interceptors(const Interceptors&) = delete;
  Interceptors& operator=(const Interceptors&) = delete;
  ~Interceptors();
};

/// Undoes the disguises in which Python's bindings pass symbolic numbers to operators, and reads
/// the running code to tell a check from a branch.
class PythonHost : public Host {
 public:
  std::optional<c10::Scalar> symbolic_number(const at::Tensor& wrapped) final;
  c10::IValue unwrap_number(const c10::IValue& number) final;
  std::optional<bool> asserted_truth() final;
};

}  // namespace fxx
