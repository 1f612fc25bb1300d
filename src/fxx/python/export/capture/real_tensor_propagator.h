// Runs a graph on copies of the example while it is being recorded, as far as someone asks.
#pragma once

#include "fxx/interpreter/interpreter.h"
#include "fxx/record/recorder.h"

namespace fxx {

class RealTensorPropagator {
 public:
  explicit RealTensorPropagator(Recorder& recorder) : recorder_(recorder) {}

  void add_input(const Node& placeholder, c10::IValue example);
  c10::IValue value_of(const Node& node);

 private:
  Recorder& recorder_;
  Interpreter values_;
  std::vector<const Node*> uncopied_;
  const Node* last_ = nullptr;
  ModeStates modes_;
};

}  // namespace fxx
