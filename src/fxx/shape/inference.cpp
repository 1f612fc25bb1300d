#include "fxx/shape/inference.h"

#include "fxx/shape/symbolic.h"

namespace fxx {
namespace {

thread_local Inference* running = nullptr;

}  // namespace

Inference::Inference(std::shared_ptr<ExprPool> pool, bool has_out_arguments)
    : pool_(std::move(pool)),
      has_out_arguments_(has_out_arguments),
      outer_(std::exchange(running, this)) {}

Inference::~Inference() { running = outer_; }

Inference* Inference::current() { return running; }

c10::Scalar Inference::unknown_number(NumberKind kind) const {
  return Symbolic::scalar(pool_, pool_->symbol(kind));
}

c10::SymInt Inference::unknown_size(Range range) const { return unknown_int(pool_, range); }

}  // namespace fxx
