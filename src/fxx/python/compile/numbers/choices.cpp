#include "fxx/python/compile/numbers/choices.h"

#include <ranges>

#include "fxx/ir/words.h"
#include "fxx/python/compile/rules/context.h"
#include "fxx/python/compile/rules/overrides.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/objects.h"

namespace fxx::compile {
namespace {

/// Whether every candidate can take the place of `like` without a change of size or dtype.
bool are_alike(const Objects& candidates, const at::Tensor& like) {
  return like.numel() == 1 && std::ranges::all_of(candidates, [&](py::handle candidate) {
           if (!is_tensor(candidate))
             return like.is_floating_point() ? is_plain_number(candidate)
                                             : is_int(candidate) && like.scalar_type() == at::kLong;
           const at::Tensor& other = as_tensor(candidate);
           return other.sizes() == like.sizes() && other.dtype() == like.dtype() &&
                  other.device() == like.device();
         });
}

py::object speculate_winner(RuleContext& context, const Objects& candidates, bool largest) {
  if (!context.may_speculate_on_data())
    throw Refusal(Reason::ReadsData, largest ? "max()" : "min()");
  context.recorder.note_fallible(largest ? "max()" : "min()");
  const FunctionStateGuard unseen(at::impl::ALL_DISABLED);
  py::object best = candidates.front();
  for (const py::object& other : std::span(candidates).subspan(1)) {
    const py::object beats =
        own(PyObject_RichCompare(other.ptr(), best.ptr(), largest ? Py_GT : Py_LT));
    if (is_tensor(beats) ? context.recorder.speculate_truth(as_tensor(beats))
                         : beats.ptr() == Py_True)
      best = other;
  }
  return best;
}

py::object put_off_speculation(RuleContext& context, const Call& call, const Objects& candidates,
                               bool largest) {
  static const Operator& alias = Operator::named("aten::alias");
  py::list listed;
  for (const py::object& candidate : candidates) listed.append(candidate);
  const py::object selected = hooks().choose(listed, largest);
  py::object stand_in;
  {
    const RealRecorder::CallPolicyGuard unrecorded(context.recorder,
                                                   RealRecorder::CallPolicy::Ignore);
    // A view of the winner keeps this call right, even if the program writes to it.
    const py::object winner = call.callee(listed);
    stand_in = is_tensor(winner) ? to_python(as_tensor(winner).alias()) : unshared_number(winner);
  }
  if (is_tensor(stand_in))
    context.recorder.record(alias, {as_tensor(selected)}, as_tensor(stand_in));
  for (const py::object& candidate : candidates) {
    if (is_tensor(candidate)) context.recorder.freeze(as_tensor(candidate));
  }
  context.reconstructor.note_stand_in(stand_in, call.callee, candidates);
  context.notes.choices.emplace(stand_in.ptr(), Choice{stand_in, selected, candidates, largest});
  return stand_in;
}

/// How many values from the top of the stack an instruction may look at.
int operand_count(const RuleContext& context, const Step& step) {
  const Instruction& instruction = step.instruction();
  const Instruction* next = step.code().after(instruction);
  // The reconstructor makes the call again for a result.
  const bool is_outermost = context.is_outermost(step.frame());
  if (instruction.op == Op::Return || next == nullptr) return is_outermost ? 0 : 1;
  const bool only_moves = instruction.touch == Touch::Nothing && instruction.op != Op::Is &&
                          (next->depth > instruction.depth ||
                           variables_of(instruction)[0].index >= 0 || instruction.op == Op::Jump ||
                           next->begin != next->offset || (is_outermost && next->op == Op::Return));
  if (only_moves || instruction.touch == Touch::LoadGlobal || instruction.touch == Touch::LoadCell)
    return 0;
  return std::max(instruction.depth - next->depth, 0) + 1;
}

/// Whether arithmetic with a tensor gives the same bits for a number as for `selected`.
bool takes_either(const RuleContext& context, const Step& step, int depth,
                  const at::Tensor& selected) {
  const Instruction& instruction = step.instruction();
  const bool is_binary =
      instruction.count == 2 && instruction.op != Op::Compare &&
      (instruction.touch == Touch::Operands || instruction.touch == Touch::InPlace);
  if (!is_binary || depth > 1) return false;
  const py::handle other = step.peek(1 - depth);
  if (!is_tensor(other) || !is_unobserved(other) || !context.recorder.knows(as_tensor(other)) ||
      context.notes.choices.contains(other.ptr()) || selected.dim() > 0 ||
      as_tensor(other).dtype() != selected.dtype() ||
      as_tensor(other).device() != selected.device() || selected.element_size() < 4) {
    return false;
  }
  const std::string_view symbol = text_of(items_of(hooks().ARITHMETIC_SYMBOLS)[instruction.arg]);
  if (symbol == "+" || symbol == "*") return true;
  // A number on the left is divided by way of a reciprocal, and on a GPU one on the right too.
  return depth == 0 && (Words("- += *= -=").contains(symbol) ||
                        (Words("/ /=").contains(symbol) && selected.is_cpu()));
}

}  // namespace

py::object choose(RuleContext& context, const Call& call, bool largest) {
  if (call.keywords || !call[0] || context.heap.phase() != Phase::Program) return {};
  const bool in_sequence =
      call.count() == 1 && (PyList_CheckExact(call[0].ptr()) || PyTuple_CheckExact(call[0].ptr()));
  const Objects candidates = in_sequence ? contents_of(call[0], Kind::List) : call.arguments();
  const auto first = std::ranges::find_if(candidates, is_tensor);
  if (candidates.size() < 2 || first == candidates.end() ||
      !std::ranges::all_of(candidates, is_unobserved))
    return {};
  py::object chosen;
  context.attempt([&] {
    if (!are_alike(candidates, as_tensor(*first))) return;
    size_t numbers = candidates.size();
    bool needs_grad = false;
    for (const py::object& candidate : candidates | std::views::filter(is_tensor)) {
      context.numbers.pin_sizes(candidate);
      needs_grad |= as_tensor(candidate).requires_grad();
      --numbers;
    }
    // `where` would send the loser a gradient, and compare numbers in the tensor's dtype.
    chosen = needs_grad || numbers > 1 ? speculate_winner(context, candidates, largest)
                                       : put_off_speculation(context, call, candidates, largest);
  });
  return RuleContext::current() != nullptr ? chosen : py::object();
}

void resolve_choices(RuleContext& context, Step& step) {
  for (int depth = std::min(operand_count(context, step), step.height()); depth-- > 0;) {
    const auto found = context.notes.choices.find(step.peek(depth).ptr());
    if (found == context.notes.choices.end()) continue;
    auto& [stand_in, selected, candidates, largest, winner] = found->second;
    if (std::ranges::all_of(candidates, is_tensor) && step.instruction().op != Op::Is) continue;
    if (!winner && takes_either(context, step, depth, as_tensor(selected))) {
      context.replace_operand(step, depth, selected);
      continue;
    }
    if (!winner) winner = speculate_winner(context, candidates, largest);
    step.put(depth, winner);
  }
}

}  // namespace fxx::compile
