// What a capture read, as a straight list of loads and checks.
//
// Objects are found by their path from the callee and its arguments, and checked by their
// structure. So equal objects pass for each other, and a guard keeps none of the user's alive. The
// list is in the order of the program's reads: each command may rely on all the checks before it.
#pragma once

#include <c10/core/DispatchKeySet.h>
#include <c10/core/TensorImpl.h>
#include <c10/util/flat_hash_map.h>

#include <optional>

#include "fxx/compile/kinds.h"
#include "fxx/compile/registers.h"

namespace fxx::compile {

struct Command {
  enum Code : uint8_t {
    // Each of these fills `out`, from the object in `a`.
    Constant,
    Weak,  ///< What the weak reference `constant` points to.
    Lookup,
    ClassDict,
    InstanceDict,
    Item,
    ItemAt,  ///< Under the key in `b`.
    Index,
    Contents,  ///< Of `number` entries, into the registers from `out` on.
    Member,
    Get,   ///< Through the descriptor `constant`.
    Call,  ///< `number` indexes the argument lists, and `constant` has the keywords.

    // These check it.
    Missing,
    Present,
    Equal,
    Address,
    Same,  ///< As `b`.
    Type,  ///< Is `b`.
    Specials,
    Definition,
    Length,
    NotEmpty,
    EmptyDict,
    NoAttributes,
    Tensor,
  };

  Code code;
  Kind kind = Kind::Opaque;
  Reg out = 0;
  Reg a = 0;
  Reg b = 0;
  int64_t number = 0;
  py::object constant;
};

/// All that a program can learn about a tensor without an operator.
struct TensorGuard {
  explicit TensorGuard(py::handle tensor);
  bool matches(py::handle tensor) const;
  std::string describe() const;

  c10::DispatchKeySet keys;
  caffe2::TypeMeta dtype;
  c10::Device device;
  bool requires_grad;
  bool is_leaf;
  bool is_plain;
  c10::DimVector sizes;
  c10::DimVector strides;
};

/// A digest of a class's bases and special methods, which C code uses without a visible lookup.
/// `each` is shown the methods.
uint64_t digest_specials(py::handle type, const std::function<void(py::handle)>& each = {});

class Guards {
 public:
  explicit Guards(Reg given) : register_count_(given) {}

  Reg new_register() { return register_count_++; }
  Reg register_count() const { return register_count_; }

  Reg load(Command command);
  Reg load_call(Reg callee, std::vector<Reg> arguments, py::object keywords);
  void check(Command command) { commands_.push_back(std::move(command)); }
  void check_tensor(Reg reg, py::handle tensor);
  void check_specials(Reg reg, uint64_t digest);
  /// `reg` must hold another object than every other register that was named here.
  void check_distinct(Reg reg, py::handle object);
  /// How reports name a register.
  void label(Reg reg, py::object name) { labels_.emplace_back(reg, std::move(name)); }

  /// Fills the registers, and returns the position of the first guard that fails.
  std::optional<size_t> first_failure(Registers& registers) const;
  /// Whether a class or a function that the capture used is gone.
  bool is_dead() const;

  /// The guard at `position`, and what was found instead.
  std::string describe_failure(size_t position, const Registers& registers) const;
  std::vector<std::string> describe_all() const;

 private:
  friend class GuardText;
  struct Specials {
    uint64_t digest;
    mutable unsigned version = 0;  ///< The class's tag when the digest last matched.
  };

  bool run(const Command& command, py::object* registers) const;
  py::object call(const Command& command, const py::object* registers) const;
  bool are_distinct(const Registers& registers) const;

  Reg register_count_;
  std::vector<Command> commands_;
  std::vector<TensorGuard> tensors_;
  std::vector<Specials> specials_;
  std::vector<std::vector<Reg>> argument_lists_;
  /// With the addresses that the capture saw. Most stay the same, and so distinct.
  std::vector<std::pair<Reg, const PyObject*>> distinct_;
  mutable ska::flat_hash_map<const PyObject*, Reg> distinct_by_address_;
  std::vector<std::pair<Reg, py::object>> labels_;
};

}  // namespace fxx::compile
