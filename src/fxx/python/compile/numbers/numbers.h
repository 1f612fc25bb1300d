// Ints and floats that will be others on later calls: counters, sizes, the values of tensors.
//
// The program gets a real number, so all code accepts it. But no one else has that very object, and
// the engine follows it by its address. Arithmetic gives another such number. A comparison is a
// decision that later calls must repeat. Any other use pins the number to its present value.
#pragma once

#include <deque>
#include <map>

#include "fxx/python/compile/guards/guards.h"
#include "fxx/record/real_recorder.h"

namespace fxx::compile {

struct Term {
  /// Who can compute it, and so where a decision on it goes.
  enum class Source : uint8_t {
    Guard,  ///< Into a guard.
    Graph,  ///< Into a check inside the graph. The graph's sizes and numbers still decide it.
    LikelyStatic,  ///< Likewise, but data could: it is a size beside one that the data decides.
    Data,          ///< Nowhere: the graph must end.
  };

  py::object value;
  Source source;
  Reg reg = 0;           ///< If guards compute it.
  Node* node = nullptr;  ///< If guards compute it, not before the graph needs it.
  bool pinned = false;
  /// How the graph can compute what guards do, so that a backend sees how sizes are related.
  std::optional<Builtin> op;
  Objects operands;  ///< Without `op`, a tensor and a dimension.
  int depth = 0;
  /// The call that gave it, if any.
  py::object function;
  Objects arguments;
};

class Numbers {
 public:
  Numbers(Guards& guards, RealRecorder& recorder) : guards_(guards), recorder_(recorder) {}

  /// Whether any number or size varies.
  bool any() const { return !by_address_.empty() || !tensors_.empty(); }
  /// Null for any other object, and for a number that is pinned.
  Term* find(py::handle object) const {
    if (by_address_.empty()) return nullptr;
    const auto found = by_address_.find(object.ptr());
    return found != by_address_.end() && !found->second->pinned ? found->second : nullptr;
  }
  /// Whether it is a tuple or a list with such a number among its own items.
  bool is_in(py::handle sequence) const;

  /// Each of these gives the number that the program should have in place of `value`.
  py::object track_input(py::handle value, Reg reg);
  py::object size(py::handle tensor, int64_t dim);
  py::object element_count(py::handle tensor);
  /// What an operator tells about a tensor's layout. A truth is a decision.
  py::object measure(const Operator& op, py::handle tensor, Arguments more, py::handle value,
                     Term::Source if_by_data = Term::Source::Data);
  py::object item(py::handle tensor, py::handle value);
  /// The graph fails unless a tensor of one element has this truth.
  void assert_truth(py::handle tensor, bool truth);
  /// Puts them into a `torch.Size` that has just been made.
  void track_sizes(py::handle tensor, py::handle shape);
  void track_input_sizes(py::handle tensor, Reg reg, Dimensions varying);
  /// Of a tensor from outside. Nothing if its strides are fixed too.
  std::optional<Dimensions> varying_sizes(const at::Tensor& tensor) const;

  /// What the program does with the outcome of one.
  struct Comparison {
    std::optional<bool> asserted;  ///< The outcome without which it raises.
    bool may_speculate;            ///< Whether a graph for each outcome beats a break.
  };
  /// How a call of `apply` treats what only the data decides.
  struct Caution {
    bool may_be_caught = true;  ///< Whether the program could be ready for an arithmetic error.
    Comparison comparison{};
  };
  /// Calls a pure function of numbers. Null if that raises or gives something else, and then the
  /// operands are pinned.
  py::object apply(py::handle function, const Objects& operands, Caution caution);

  /// The program asks whether two numbers of one type are the same object.
  void decide_identity(py::handle a, py::handle b);
  /// Whether `number` is `source`, or a few steps of arithmetic lead from that to it.
  bool derives(py::handle number, py::handle source, int steps = 4) const;
  void pin(py::handle number);
  void pin_sizes(py::handle tensor);
  /// Fixes all that the call has been given so far, and so all that is not data.
  void pin_inputs();

  Node* node_of(Term& term);

  /// The object that eager would have in the place of a tracked number, or of a tuple with one.
  py::handle original(py::handle object) const {
    const auto found = originals_.empty() ? originals_.end() : originals_.find(object.ptr());
    return found != originals_.end() ? py::handle(found->second) : object;
  }
  /// The copy must live as long as this does.
  void note_copy(py::handle copy, py::handle of) {
    originals_.emplace(copy.ptr(), borrow(original(of)));
  }
  /// Puts the originals into an object's own items or members.
  void untrack(py::handle object, Kind kind) const;
  /// Fills in the numbers that guards would compute.
  void fill(Registers& registers) const;

 private:
  struct Sized {
    py::object tensor;
    Reg reg;
    Dimensions varying;
    std::optional<TensorGuard> as_given;  ///< Until it is pinned.
  };
  /// A function, or a node, and a kind and a value for each of its operands.
  using Key = std::vector<uint64_t>;

  py::object add(py::handle value, Term term);
  py::object in_guards(py::handle function, const Objects& operands, py::handle result);
  py::object in_graph(py::handle function, const Objects& operands, py::handle result,
                      Term::Source source, Caution caution);
  py::object conclude(Node* node, py::handle result, Term::Source source,
                      Comparison comparison = {});
  py::object measure_input(const Sized& input, int64_t dim, int64_t value);
  const Sized* as_input(py::handle tensor) const;
  Argument argument(py::handle number);
  Reg register_of(py::handle number);

  Guards& guards_;
  RealRecorder& recorder_;
  std::deque<Term> terms_;
  ska::flat_hash_map<const PyObject*, Term*> by_address_;
  ska::flat_hash_map<const PyObject*, py::object> originals_;
  std::vector<Term*> inputs_;
  std::unordered_map<const PyObject*, Sized> tensors_;
  std::map<Key, py::object> known_;
};

/// The right to put tracked numbers into the user's objects. One capture has it at a time, or one
/// would take the other's numbers for constants. A capture that does not get it lets no number
/// vary.
class TrackingLock {
 public:
  TrackingLock() {
    mine = got_;
    taken = true;
  }
  TrackingLock(const TrackingLock&) = delete;
  TrackingLock& operator=(const TrackingLock&) = delete;
  ~TrackingLock() {
    mine = had_;
    if (got_) taken = false;
  }

  static bool is_mine() { return mine; }

 private:
  static inline bool taken = false;  ///< The GIL guards it.
  static inline thread_local bool mine = false;
  bool had_ = mine;
  bool got_ = !taken;
};

}  // namespace fxx::compile
