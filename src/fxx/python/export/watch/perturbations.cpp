#include "fxx/python/export/watch/perturbations.h"

#include <algorithm>
#include <cmath>

#include "fxx/ir/words.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/export/watch/outer_state.h"

namespace fxx {
namespace {

/// A prime, so that no period divides it.
constexpr double kCallsAhead = 100'003;
/// A larger integer is an address or a hash.
constexpr double kLargestCount = 1e12;
constexpr Words kClocks(
    "time time_ns perf_counter perf_counter_ns monotonic monotonic_ns "
    "process_time times now utcnow today");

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

/// How many values on top of the stack may be numbers that it computes with.
int operand_count(const Instruction& instruction) {
  switch (instruction.touch) {
    case Touch::Operands:
    case Touch::InPlace: return instruction.count;
    case Touch::Contains: return 2;
    case Touch::Truth: return 1;
    case Touch::Call: return instruction.flag ? 0 : std::min(instruction.arg, 2);
    default: return 0;
  }
}

/// A counter that has been moved past the end of a schedule gets its last item.
void clamp_index(Step& step) {
  const py::handle table = step.peek(1);
  if ((PyList_Check(table.ptr()) || PyTuple_Check(table.ptr())) &&
      number_in(step.peek()) >= static_cast<double>(items_of(table).size()))
    step.put(0, py::int_(-1));
}

}  // namespace

bool Perturbations::Samples::varies(size_t operand) const {
  return std::ranges::any_of(operands, [&](const Operands& sample) {
    return std::abs(sample[operand] - operands[0][operand]) > 0;
  });
}

double Perturbations::Samples::trend(size_t operand) const {
  const double rise = operands.back()[operand] - operands.front()[operand];
  const auto goes_against = [&](const Operands& a, const Operands& b) {
    return !((b[operand] - a[operand]) * rise > 0);
  };
  const bool is_monotone =
      operands.size() > 1 && std::ranges::adjacent_find(operands, goes_against) == operands.end();
  return is_monotone ? rise / static_cast<double>(operands.size() - 1) : 0;
}

bool Perturbations::Samples::is_settled() const {
  if (outcomes.size() != 1 || (!varies(0) && !varies(1))) return true;
  // As in `random() < rate`, with a rate of 0 or 1.
  const size_t moving = varies(0) ? 0 : 1;
  const double bound = operands[0][1 - moving];
  const auto is_fraction = [&](const Operands& sample) {
    return sample[moving] > 0 && sample[moving] < 1;
  };
  if (!varies(1 - moving) && (bound <= 0 || bound >= 1) && trend(moving) == 0 &&
      std::ranges::all_of(operands, is_fraction))
    return true;
  // As in `steps > 0`.
  const auto gap = [](const Operands& sample) { return sample[1] - sample[0]; };
  const double growth = aged ? gap(*aged) - gap(operands.back()) : 0;
  return growth * gap(operands.back()) > 0 &&
         std::abs(growth) > std::abs(trend(moving)) * kCallsAhead / 2 && trend(moving) != 0;
}

void Perturbations::begin(Mode mode) {
  mode_ = mode;
  observed_calls_ += mode == Mode::Observe ? 1 : 0;
  has_meddled_ = false;
  visits_.clear();
}

void Perturbations::flip(const Site& site) {
  begin(Mode::Flip);
  flipped_ = site;
}

bool Perturbations::has_seen_change() const {
  return std::ranges::any_of(
      samples_, [](const auto& entry) { return entry.second.varies(0) || entry.second.varies(1); });
}

std::vector<Perturbations::Site> Perturbations::open_decisions() const {
  std::vector<Site> sites;
  for (const auto& [site, samples] : samples_) {
    if (!samples.is_settled()) sites.push_back(site);
  }
  return sites;
}

void Perturbations::before(Step& step, Stepper& stepper, Callees& callees) {
  if (is_call(step)) before_call(step, stepper, callees);
  const Instruction& instruction = step.instruction();
  if (mode_ == Mode::Age && has_meddled_ && instruction.touch == Touch::LoadItem) clamp_index(step);
  const int count = operand_count(instruction);
  if (mode_ == Mode::Rest || count == 0) return;
  const bool is_truth = instruction.touch == Touch::Truth;
  const Operands operands = {number_in(step.peek()), count > 1  ? number_in(step.peek(1))
                                                     : is_truth ? 0
                                                                : NAN};
  if (std::isnan(operands[0]) && (count == 1 || std::isnan(operands[1]))) return;
  const PyObject* code = step.frame().code.ptr();
  const Site site = {code, instruction.offset, visits_[{code, instruction.offset}]++};

  if (mode_ == Mode::Observe) {
    Samples& samples = samples_[site];
    samples.code = borrow(step.frame().code);
    samples.operands.push_back(operands);
    if (observed_calls_ == 2) samples.in_second_call = operands;
    if (is_truth) samples.outcomes.insert(operands[0] != 0);
    if (instruction.op == Op::Compare || instruction.op == Op::Contains) {
      stepper.after(step, [&samples](Step& next) {
        if (PyBool_Check(next.peek().ptr())) samples.outcomes.insert(next.peek().ptr() == Py_True);
      });
    }
  } else if (const auto known = samples_.find(site);
             known != samples_.end() && mode_ == Mode::Age) {
    known->second.aged = operands;
    age_operands(step, known->second, count);
  } else if (mode_ == Mode::Flip && site == flipped_) {
    const auto turn = [other = !*known->second.outcomes.begin()](Step& at) {
      at.put(0, py::bool_(other));
    };
    if (is_truth) {
      turn(step);
    } else {
      stepper.after(step, turn);
    }
    has_ever_meddled_ = true;
  }
}

/// A number that is not as it was in the second call has been computed from one that was moved.
void Perturbations::age_operands(Step& step, Samples& samples, int count) {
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

void Perturbations::before_call(Step& step, Stepper& stepper, Callees& callees) {
  static const py::handle next = import_forever("builtins", "next");
  const Step::CallOperands call = step.call();
  const std::pair place(step.frame().code.ptr(), step.instruction().offset);
  if (mode_ == Mode::Observe) natural_calls_.insert(place);
  // A branch that the model has not taken by itself may do anything.
  if (has_ever_meddled_ && !natural_calls_.contains(place) &&
      callees.role_of(call.function) == Callees::Role::Unknown)
    return Callees::skip(step);

  // An iterator that only the stack holds was made for this call.
  const bool advances =
      call.function.is(next) && !call.values.empty() && Py_REFCNT(call.values[0]) > 1;
  if (!advances && !is_source(call.function) && !(call.self && is_source(call.self))) return;
  has_drawn_ = true;
  if (mode_ == Mode::Age &&
      kClocks.contains(std::string(py::str(py::getattr(call.function, "__name__", py::none()))))) {
    stepper.after(step, [](Step& after) { after.put(0, hooks().much_later(after.peek())); });
    has_meddled_ = has_ever_meddled_ = true;
  }
}

}  // namespace fxx
