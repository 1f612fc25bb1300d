// Captures one call. The call really runs, on real objects, and the engine watches:
//
//   instructions.cpp  sees each instruction before CPython runs it, and tells `Access`
//   calls.cpp         takes over each call of something that is not Python code, and applies its
//   rule Tape              sees each operator
//
// When the engine meets something that it cannot account for, it gives up and the call simply goes
// on. So the first call is eager's whatever happens, and only later calls depend on the engine.
#pragma once

#include <set>

#include "fxx/compile/access.h"
#include "fxx/compile/call.h"
#include "fxx/compile/entry.h"
#include "fxx/cpython/stepper.h"

namespace fxx::compile {

struct Rule;

class Engine final : private Observer, private Tape::Host {
 public:
  struct Options {
    bool fullgraph;  ///< Whether giving up also ends the call.
    Undo* undo;      ///< Where to save tensors and generators before they change, or null.
  };

  Engine(Entry& entry, Options options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() override;

  /// The engine of this thread, unless it has given up.
  static Engine* current();

  /// Makes the call, and fills in the entry. `registers` gets what a later call would find.
  py::object capture(const Call& call, Registers& registers);
  const std::optional<Refusal>& refusal() const { return refusal_; }

  // The rest is for rules.

  /// Makes a call of the program's, under the rule for its callee.
  py::object perform(Call call);
  /// Makes a call as it is, and watches the Python code that it runs.
  py::object run(const Call& call);
  /// Likewise in another phase. If it raises, the capture ends.
  py::object run_in(Phase phase, Tape::Attention attention, const Call& call);

  /// Runs part of the analysis, and says whether it succeeded. If not, the engine has given up.
  bool attempt(c10::function_ref<void()> analysis);
  void refuse(Reason reason, std::string_view subject);
  /// The frames of the call so far, outermost first.
  std::vector<Frame> frames() const;
  /// Whether the running function is one of a set in `_support.py`.
  bool is_called_from(py::handle codes) const;

  Entry& entry;
  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  Tape tape;
  Heap heap;
  Builder builder;
  Journal journal;
  Access access;

  /// What rules remember about the call.
  struct Notes {
    int autocast_nesting = 0;
    bool has_effects = false;
    bool began_in_handler = is_handling_exception();
    std::shared_ptr<const HostFunction> run_python;
    std::set<std::pair<const void*, const void*>> copied_memory;  ///< With the copy's memo.
    ska::flat_hash_set<const PyObject*> asked;
  } notes;

 private:
  enum class Author : uint8_t { User, Library, Machinery };

  // engine.cpp
  void give_up(Reason reason, std::string_view subject) override;
  void run_operator(bool foreign, c10::function_ref<void()> run) override;
  void stop();
  void end_if_refused();
  void adopt_arguments(const Call& call);
  void finish(py::object& result, Registers& registers);
  Author author_of(py::handle code);

  // instructions.cpp
  bool watches(py::handle code) override;
  void before(Step& step) override;
  bool is_muted(const Frame& frame);
  void start_frame(Step& step);
  void analyse(Step& step);
  void analyse_write(Step& step);
  void analyse_call(Step& step);
  void analyse_import(const Step& step);
  void analyse_match(const Step& step);

  // calls.cpp
  py::object perform_function(Call& call);
  py::object perform_native(Call& call);
  py::object construct(const Call& call);
  py::object forward_of(py::handle module);

  Options options_;
  Engine* outer_;
  bool active_ = true;
  bool must_end_ = false;
  std::optional<Refusal> refusal_;
  Frame base_ = Frame::current();
  std::optional<CollectorPause> pause_;
  Stepper* stepper_ = nullptr;
  const _PyInterpreterFrame* muting_ = nullptr;  ///< What its instruction calls is not watched.
  uint64_t steps_ = 0;
  ska::flat_hash_map<const PyObject*, Author> authors_;
  ska::flat_hash_map<const void*, std::pair<py::object, const Rule*>> rules_;

  friend py::object construct(Engine& engine, Call& call, const Rule& rule);
};

/// A callable that makes each call of `callee` through the engine, if there is one at the time.
py::object diverted(py::handle callee);

}  // namespace fxx::compile
