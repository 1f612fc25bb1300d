// Looks at calls far ahead without making all those in between. While a model is called a few
// times, this notes the numbers that differ from call to call. In a later call it then moves them
// far on, or gives an instruction an outcome that they have not yet led to.
#pragma once

#include <array>
#include <map>
#include <set>

#include "fxx/python/cpython/stepper.h"
#include "fxx/python/export/watch/code_facts.h"

namespace fxx {

class TrialCalls {
 public:
  /// One run of an instruction: the code, the offset, and how often the call had been there.
  using Site = std::tuple<const PyObject*, int, int>;

  /// Puts a value on the stack before the instruction, or in the place of its result.
  struct ForcedOutcome {
    Site site;
    std::optional<int> depth;
    py::object value;
  };

  // One of these comes before each call.
  void observe() { begin(Mode::Observe); }
  void rest() { begin(Mode::Rest); }
  /// In the place of the second call that was observed.
  void age() { begin(Mode::Age); }
  void force(const ForcedOutcome& outcome);

  void before(Step& step, Stepper& stepper, Callees& callees);

  /// Whether an observed call has used a clock, a random generator or an iterator that outlives it.
  bool has_drawn() const { return has_drawn_; }
  bool has_seen_change() const;
  /// For what has always come out one way and may not stay so. Call `age` first.
  std::vector<ForcedOutcome> untried_outcomes() const;

  bool changes_state = false;  ///< Whether the model does, so that several calls are made.
  bool is_first_call = false;

 private:
  enum class Mode : uint8_t { Observe, Rest, Age, Force };
  /// The two values on top of the stack. NaN stands for what is no number.
  using Operands = std::array<double, 2>;
  struct Samples {
    py::object code;
    std::vector<Operands> operands;
    Operands in_second_call = {NAN, NAN};
    std::optional<Operands> aged;
    py::list inputs;  ///< All operands, for those that are text, tuples or arrays.
    py::list results;
    py::list sources;  ///< Where the generator or the iterator stood before each draw.
    py::object table;  ///< That it looks into, or draws from.
    int key_depth = 0;
    Touch touch;
    bool is_power = false;

    bool varies(size_t operand) const;
    bool inputs_vary() const;
    /// By how much it grows with each call, or 0 if it does not only rise or only fall.
    double trend(size_t operand) const;
    bool is_settled() const;
  };

  void begin(Mode mode);
  /// Gives the generator or the iterator that the call draws from, if any.
  py::object before_call(Step& step, Stepper& stepper, Callees& callees);
  static void observe_outcome(Step& step, Stepper& stepper, Samples& samples, Callees& callees);
  void age_operands(Step& step, Samples& samples, int count);

  Mode mode_ = Mode::Rest;
  int observed_calls_ = 0;
  ForcedOutcome forced_;
  bool has_meddled_ = false;  ///< In this call.
  bool has_ever_meddled_ = false;
  bool has_drawn_ = false;
  std::map<std::pair<const PyObject*, int>, int> visits_;
  std::map<Site, Samples> samples_;
  std::set<std::pair<const PyObject*, int>> natural_calls_;
};

}  // namespace fxx
