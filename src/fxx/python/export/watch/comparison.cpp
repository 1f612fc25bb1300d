#include "fxx/python/export/watch/comparison.h"

#include "fxx/passes/numbering.h"
#include "fxx/python/convert/values.h"

namespace fxx {
namespace {

using Term = AbstractMachine::Term;

/// The calls of a recording, on numbers.
class AbstractCalls {
 public:
  AbstractCalls(Numbering& numbering, const Recording& recording, const Scenario& scenario)
      : numbering_(numbering),
        machine_(numbering),
        recording_(recording),
        flat_(recording.program.flat),
        scenario_(scenario) {
    for (size_t i = 0; i < recording.state.size(); ++i)
      state_.push_back(machine_.state(*flat_.inputs[i].placeholder, as_tensor(recording.state[i])));
    start_graph();
  }

  /// Each of these gives the number for the outcome of the next call. It includes `watched`, which
  /// are tensors of the model.
  Numbering::Number run_program(std::span<const py::object> watched) {
    CallSequence::RecordedCall call{.results = results_of(*flat_.graph),
                                    .last = flat_.graph->last()};
    for (const Program::Input& input : std::span(flat_.inputs).subspan(state_.size()))
      call.arguments.push_back(input.placeholder);
    for (size_t i = 0; i < flat_.updates.size(); ++i)
      call.rebound.emplace(recording_.state[flat_.updates[i].input].ptr(), call.results[i].node());
    call.results.erase(call.results.begin(), call.results.begin() + std::ssize(flat_.updates));
    start_graph();
    return run(call, watched);
  }

  Numbering::Number run(const CallSequence::RecordedCall& call,
                        std::span<const py::object> watched) {
    AbstractMachine::Frame& frame = *frame_;
    std::vector<Term> arguments;
    for (size_t i = 0; i < call.arguments.size(); ++i) {
      const auto tie = scenario_.ties.find(i);
      arguments.push_back(tie != scenario_.ties.end() ? arguments[tie->second]
                                                      : machine_.new_tensor(numbering_.of(c10::str(
                                                            "argument ", i, " of call ", calls_))));
      frame[*call.arguments[i]] = arguments.back();
    }
    ++calls_;
    frame.run_through(*call.last);

    std::map<const PyObject*, const Term*> held;
    for (size_t i = 0; i < state_.size(); ++i) {
      const auto rebound = call.rebound.find(recording_.state[i].ptr());
      if (rebound != call.rebound.end()) state_[i] = frame[*rebound->second];
      held.emplace(recording_.state[i].ptr(), &state_[i]);
    }
    Numbering::Parts parts = {frame.read(Sequence{Sequence::Kind::Tuple, call.results}),
                              machine_.effects()};
    for (const Term& argument : arguments) parts.push_back(machine_.read(argument));
    for (const py::object& tensor : watched) parts.push_back(machine_.read(*held.at(tensor.ptr())));
    return numbering_.of(std::move(parts));
  }

 private:
  void start_graph() {
    frame_ = std::make_unique<AbstractMachine::Frame>(machine_, *flat_.graph, flat_.dimensions);
    for (size_t i = 0; i < state_.size(); ++i) (*frame_)[*flat_.inputs[i].placeholder] = state_[i];
  }

  Numbering& numbering_;
  AbstractMachine machine_;
  const Recording& recording_;
  const Program& flat_;
  const Scenario& scenario_;
  std::vector<Term> state_;
  std::unique_ptr<AbstractMachine::Frame> frame_;
  size_t calls_ = 0;
};

/// The parameters and buffers, but for caches that the program fills anew on each call.
std::vector<py::object> lasting_state(const Recording& recording) {
  std::vector<py::object> tensors;
  for (size_t i = 0; i < recording.state.size(); ++i) {
    const Program::Input& input = recording.program.flat.inputs[i];
    if (input.kind != InputKind::Constant &&
        std::ranges::count(recording.dropped_effects, input.path) == 0)
      tensors.push_back(recording.state[i]);
  }
  return tensors;
}

}  // namespace

bool compute_same(const Recording& a, const Recording& b, const Scenario& scenario) {
  Numbering numbering;
  const std::vector<py::object> watched = lasting_state(a);
  return AbstractCalls(numbering, a, scenario).run_program(watched) ==
         AbstractCalls(numbering, b, scenario).run_program(watched);
}

std::optional<Difference> find_difference(const Recording& program, const CallSequence& model,
                                          const Scenario& scenario) {
  Numbering numbering;
  const std::vector<py::object> watched = lasting_state(program);
  AbstractCalls ours(numbering, program, scenario);
  AbstractCalls theirs(numbering, model.recording, scenario);
  for (size_t i = 0; i < model.calls.size(); ++i) {
    const Numbering::Number computed = ours.run_program(watched);
    const Numbering::Number wanted = theirs.run(model.calls[i], watched);
    if (computed == wanted) continue;
    const Origin origin = numbering.first_difference(computed, wanted);
    // A result that is a plain number has no node.
    return Difference{i, origin.user_line().empty() ? model.calls[i].last->origin : origin};
  }
  return std::nullopt;
}

}  // namespace fxx
