// Collects what a model asks about its call, as conditions on the inputs and the modes.
#pragma once

#include "fxx/record/program.h"
#include "fxx/record/recorder.h"

namespace fxx {

class ConditionCollector {
 public:
  explicit ConditionCollector(Recorder& recorder);

  /// For a parameter, a buffer or an argument.
  void add_input(const at::Tensor& fake, const Node& placeholder, bool is_argument);
  /// `tensors` are those that the question is about. The identity of a single one may be compared
  /// with that of any other that comes alone.
  void note(const Condition& question, const Stack& tensors);
  const std::vector<Condition>& conditions() const { return conditions_; }

 private:
  struct Input {
    at::Tensor fake;
    const Node* placeholder;
    bool is_argument;
  };

  Condition& add(Condition condition);
  const Input* input_of(const at::Tensor& tensor) const;
  void note_mode(Condition::Kind kind);
  void note_requires_grad(const at::Tensor& tensor);
  void note_leaf(const at::Tensor& tensor);
  void note_attribute(Condition question, const at::Tensor& tensor);
  void note_identity(const at::Tensor& tensor);
  void note_comparison(const at::Tensor& a, const at::Tensor& b);
  void note_copy(const at::Tensor& source, const at::Tensor& result);

  Recorder& recorder_;
  bool grad_mode_;
  bool inference_mode_;
  ska::flat_hash_map<const c10::TensorImpl*, Input> inputs_;
  std::vector<Input> identified_;
  ska::flat_hash_set<const Node*> differentiated_;
  std::vector<Condition> conditions_;
};

}  // namespace fxx
