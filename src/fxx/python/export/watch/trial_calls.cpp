#include "fxx/python/export/watch/trial_calls.h"

#include <opcode.h>

#include <algorithm>
#include <cmath>

#include "fxx/ir/words.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/export/watch/outer_state.h"
#include "fxx/python/model/channels.h"

namespace fxx {
namespace {

/// A prime, so that no period divides it.
constexpr double kCallsAhead = 100'003;
/// A larger integer is an address or a hash.
constexpr double kLargestCount = 1e12;
constexpr Words kClocks(
    "time time_ns perf_counter perf_counter_ns monotonic monotonic_ns "
    "process_time times now utcnow today localtime gmtime strftime");

double number_in(py::handle value) {
  if (value && PyFloat_Check(value.ptr())) return PyFloat_AS_DOUBLE(value.ptr());
  if (value && std::string_view(Py_TYPE(value.ptr())->tp_name).starts_with("numpy.float"))
    return py::float_(borrow(value));
  if (value && std::string_view(Py_TYPE(value.ptr())->tp_name).starts_with("numpy.int"))
    return number_in(own(PyNumber_Index(value.ptr())));
  if (!value || !PyLong_CheckExact(value.ptr())) return NAN;
  int overflow = 0;
  const auto number = static_cast<double>(PyLong_AsLongLongAndOverflow(value.ptr(), &overflow));
  return overflow == 0 && std::abs(number) < kLargestCount ? number : NAN;
}

bool is_data(py::handle value) {
  return PyBool_Check(value.ptr()) || PyUnicode_Check(value.ptr()) || PyTuple_Check(value.ptr()) ||
         !std::isnan(number_in(value)) ||
         std::string_view(Py_TYPE(value.ptr())->tp_name).starts_with("numpy.");
}

c10::SmallVector<PyObject*, 8> inputs_of(const Step& step, int count) {
  if (step.instruction().op == Op::Call) {
    auto [function, self, values] = step.call();
    if (self) values.push_back(self.ptr());
    return values;
  }
  c10::SmallVector<PyObject*, 8> values;
  const Touch touch = step.instruction().touch;
  count = touch == Touch::LoadItem ? 2 : touch == Touch::Iterate ? 1 : count;
  while (std::ssize(values) < count)
    values.push_back(step.peek(static_cast<int>(values.size())).ptr());
  return values;
}

/// How many values on top of the stack may be numbers that it computes with.
int operand_count(const Instruction& instruction) {
  switch (instruction.touch) {
    case Touch::Operands:
    case Touch::InPlace: return instruction.count;
    case Touch::Contains: return 2;
    case Touch::LoadItem:
    case Touch::Truth: return 1;
    case Touch::Call: return instruction.flag ? 0 : std::min(instruction.arg, 2);
    default: return 0;
  }
}

/// For two results of `position_of`. An iterator that each call makes anew begins where it did.
bool has_advanced(py::handle first, py::handle last) {
  return PyIter_Check(first.ptr()) != 0 ? first.is(last) : !first.equal(last);
}

/// A counter that has been moved past the end of a schedule gets its last item.
void clamp_index(Step& step) {
  const py::handle table = step.peek(1);
  if ((PyList_Check(table.ptr()) || PyTuple_Check(table.ptr())) &&
      number_in(step.peek()) >= static_cast<double>(items_of(table).size()))
    step.put(0, py::int_(-1));
}

}  // namespace

/// The first call does not count, since it may fill a cache.
bool TrialCalls::Samples::varies(size_t operand) const {
  const auto differs = [&](const Operands& sample) {
    return std::abs(sample[operand] - operands.back()[operand]) > 0;
  };
  return std::ranges::any_of(std::span(operands).subspan(1), differs) || (aged && differs(*aged));
}

bool TrialCalls::Samples::inputs_vary() const {
  return touch != Touch::Truth && hooks().have_varied(inputs).cast<bool>();
}

double TrialCalls::Samples::trend(size_t operand) const {
  const double rise = operands.back()[operand] - operands.front()[operand];
  const auto goes_against = [&](const Operands& a, const Operands& b) {
    return !((b[operand] - a[operand]) * rise > 0);
  };
  const bool is_monotone =
      operands.size() > 1 && std::ranges::adjacent_find(operands, goes_against) == operands.end();
  return is_monotone ? rise / static_cast<double>(operands.size() - 1) : 0;
}

bool TrialCalls::Samples::is_settled() const {
  if (!varies(0) && !varies(1)) return !inputs_vary();
  // As in `steps * rate` with a rate of 0, and in `decay ** steps` with a decay of 1.
  const size_t moving = varies(0) ? 0 : 1;
  const double bound = operands[0][1 - moving];
  if (touch != Touch::Call && !PyBool_Check(results[0].ptr()) && !varies(1 - moving) &&
      (bound == 0 || (bound == 1 && is_power)))
    return true;
  // As in `random() < rate`, with a rate of 0 or 1.
  const auto is_fraction = [&](const Operands& sample) {
    return sample[moving] > 0 && sample[moving] < 1;
  };
  if (!varies(1 - moving) && (bound <= 0 || bound >= 1) && trend(moving) == 0 &&
      std::ranges::all_of(operands, is_fraction))
    return true;
  // As in `steps > 0`.
  const auto gap = [](const Operands& sample) { return sample[1] - sample[0]; };
  const double growth = aged ? gap(*aged) - gap(operands.back()) : 0;
  const double rise = gap(operands.back()) - gap(operands.front());
  return growth * gap(operands.back()) > 0 && growth * rise > 0 &&
         std::abs(growth) > std::abs(trend(moving)) * kCallsAhead / 2 && trend(moving) != 0;
}

void TrialCalls::begin(Mode mode) {
  mode_ = mode;
  observed_calls_ += mode == Mode::Observe ? 1 : 0;
  has_meddled_ = false;
  visits_.clear();
}

void TrialCalls::force(const ForcedOutcome& outcome) {
  begin(Mode::Force);
  forced_ = outcome;
}

bool TrialCalls::has_seen_change() const {
  return std::ranges::any_of(samples_, [](const auto& entry) {
    return entry.second.inputs_vary() || entry.second.varies(0);
  });
}

std::vector<TrialCalls::ForcedOutcome> TrialCalls::untried_outcomes() const {
  std::vector<ForcedOutcome> outcomes;
  for (const auto& [site, samples] : samples_) {
    const auto add = [&, &site = site](std::optional<int> depth, const py::list& values) {
      for (const py::handle value : values) outcomes.push_back({site, depth, borrow(value)});
    };
    const std::span sources = items_of(samples.sources);
    const bool draws = sources.size() > 1 && has_advanced(sources.front(), sources.back());
    if (samples.table && sources.empty() && samples.inputs_vary())
      add(samples.key_depth, hooks().keys_to_try(samples.table));
    // An item that is always the same can change with its table, but not with its key.
    const bool has_moving_key = samples.table && (samples.varies(0) || samples.varies(1));
    if (!samples.results.empty() && (draws || (!has_moving_key && !samples.is_settled()))) {
      add(samples.touch == Touch::Truth ? std::optional(0) : std::nullopt,
          hooks().results_to_try(samples.results, draws,
                                 samples.table ? samples.table : py::none()));
    }
  }
  return outcomes;
}

void TrialCalls::before(Step& step, Stepper& stepper, Callees& callees) {
  const py::object source = is_call(step) ? before_call(step, stepper, callees) : py::object();
  const Instruction& instruction = step.instruction();
  if (mode_ == Mode::Rest) return;
  const int count = operand_count(instruction);
  Operands operands = {NAN, instruction.touch == Touch::Truth ? 0 : NAN};
  for (int depth = 0; depth < std::min(count, 2); ++depth)
    operands.at(depth) = number_in(step.peek(depth));
  const auto inputs = inputs_of(step, count);
  if (!source && std::ranges::none_of(inputs, is_data)) return;
  py::list data;
  for (const py::handle input : inputs) data.append(is_data(input) ? input : Py_None);
  const PyObject* code = step.frame().code.ptr();
  const Site site = {code, instruction.offset, visits_[{code, instruction.offset}]++};
  if (mode_ == Mode::Observe) {
    Samples& samples = samples_[site];
    samples.code = borrow(step.frame().code);
    samples.operands.push_back(operands);
    samples.inputs.append(data);
    if (observed_calls_ == 2) samples.in_second_call = operands;
    if (source) samples.sources.append(hooks().position_of(source));
    observe_outcome(step, stepper, samples, callees);
  } else if (const auto known = samples_.find(site);
             known != samples_.end() && mode_ == Mode::Age) {
    known->second.aged = operands;
    known->second.inputs.append(data);
    if (instruction.touch != Touch::LoadItem) return age_operands(step, known->second, count);
    if (has_meddled_) clamp_index(step);
  } else if (mode_ == Mode::Force && site == forced_.site) {
    if (forced_.depth) step.put(*forced_.depth, forced_.value);
    if (!forced_.depth) stepper.after(step, [this](Step& next) { next.put(0, forced_.value); });
    has_ever_meddled_ = true;
  }
}

void TrialCalls::observe_outcome(Step& step, Stepper& stepper, Samples& samples, Callees& callees) {
  samples.touch = step.instruction().touch;
  samples.is_power = step.instruction().op == Op::Other && step.instruction().arg == NB_POWER;
  if (samples.touch == Touch::Truth) return samples.results.append(samples.operands.back()[0] != 0);
  if (samples.touch == Touch::LoadItem) samples.table = borrow(step.peek(1));
  if (is_call(step)) {
    const Step::CallOperands call = step.call();
    const bool draws = !samples.sources.empty();
    if (draws && !call.values.empty()) samples.table = borrow(call.values[0]);
    if (call.self && PyDict_Check(call.self.ptr()) && !call.values.empty()) {
      samples.table = borrow(call.self);
      samples.key_depth = static_cast<int>(call.values.size()) - 1;
    }
    const Callees::Role role = callees.role_of(call.function);
    const bool computes = role == Callees::Role::Harmless || role == Callees::Role::Text;
    if (!draws && (!computes || is_type_test(call.function))) return;
  }
  stepper.after(step, [&samples](Step& next) {
    const bool is_value = is_data(next.peek()) && !PyTuple_Check(next.peek().ptr());
    if (is_value || !samples.sources.empty()) samples.results.append(next.peek());
  });
}

/// A number that is not as it was in the second call has been computed from one that was moved.
void TrialCalls::age_operands(Step& step, Samples& samples, int count) {
  if (!samples.aged) return;
  auto& aged = *samples.aged;
  for (int depth = 0; depth < count; ++depth) {
    double& number = aged.at(depth);
    const double trend = samples.trend(depth);
    if (trend == 0 || std::isnan(number) ||
        (has_meddled_ && number != samples.in_second_call.at(depth)))
      continue;
    number += trend * kCallsAhead;
    step.put(depth, own(PyIndex_Check(step.peek(depth).ptr()) != 0 ? PyLong_FromDouble(number)
                                                                   : PyFloat_FromDouble(number)));
    has_meddled_ = has_ever_meddled_ = true;
  }
}

py::object TrialCalls::before_call(Step& step, Stepper& stepper, Callees& callees) {
  static const py::handle next = import_forever("builtins", "next");
  const Step::CallOperands call = step.call();
  const std::pair place(step.frame().code.ptr(), step.instruction().offset);
  if (mode_ == Mode::Observe) natural_calls_.insert(place);
  // A branch that the model has not taken by itself may do anything.
  if (has_ever_meddled_ && !natural_calls_.contains(place) &&
      callees.role_of(call.function) == Callees::Role::Unknown) {
    Callees::skip(step);
    return {};
  }

  // The watcher allows only those that the call has made itself.
  if (const py::handle receiver = call.receiver(); receiver && is_channel(receiver)) return {};
  // An iterator that only the stack holds was made for this call.
  const bool advances =
      call.function.is(next) && !call.values.empty() && Py_REFCNT(call.values[0]) > 1;
  if (!advances && !is_source(call.function) && !(call.self && is_source(call.self))) return {};
  has_drawn_ = true;
  if (mode_ == Mode::Age && kClocks.contains(function_name(call.function))) {
    stepper.after(step, [](Step& after) { after.put(0, hooks().much_later(after.peek())); });
    has_meddled_ = has_ever_meddled_ = true;
  }
  const py::object owner = advances    ? borrow(call.values[0])
                           : call.self ? borrow(call.self)
                                       : py::getattr(call.function, "__self__", py::none());
  const bool is_generator =
      !PyModule_Check(owner.ptr()) && !PyType_Check(owner.ptr()) && is_source(owner);
  return is_generator ? owner : py::object();
}

}  // namespace fxx
