#include "fxx/python/compile/rules/context.h"

namespace fxx::compile {
namespace {

thread_local RuleContext* current_context = nullptr;

}  // namespace

RuleContext::RuleContext(Guards& guards, Profile& profile, Undo* undo)
    : recorder(*graph, *this, undo),
      numbers(guards, recorder),
      heap(guards, recorder, numbers, profile),
      reconstructor(heap, recorder),
      side_effects(heap, reconstructor, recorder),
      access(heap, side_effects, recorder),
      outer_(std::exchange(current_context, this)) {}

RuleContext::~RuleContext() { current_context = outer_; }

RuleContext* RuleContext::current() {
  return current_context != nullptr && current_context->is_recording() ? current_context : nullptr;
}

}  // namespace fxx::compile
