// What a capture read, as a straight list of loads and checks.
//
// Objects are found by their path from the callee and its arguments, and checked by their
// structure. So equal objects pass for each other, and a guard keeps none of the user's alive. The
// list is in the order of the program's reads: each command may rely on all the checks before it.
#pragma once

#include <c10/core/DispatchKeySet.h>
#include <c10/core/TensorImpl.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <optional>

#include "fxx/python/compile/heap/kinds.h"
#include "fxx/python/compile/numbers/profile.h"
#include "fxx/python/cpython/continuation.h"

namespace fxx::compile {

/// Numbers the objects that one cached call finds or makes. The callee and its arguments come
/// first, or after a break the slots of the frames.
using Reg = uint32_t;

/// A register holds null for something that is missing.
using Registers = Slots;

constexpr int64_t kAllDimensions = -1;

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
    Get,     ///< Through the descriptor `constant`.
    Size,    ///< Of a tensor, in the dimension `number` or in `kAllDimensions`.
    Call,    ///< `number` indexes the argument lists, and `constant` has the keywords.
    Cached,  ///< Likewise, but it only looks into an `lru_cache`, and fails on a miss.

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
    Number,     ///< Is a plain one of the class `constant`.
    Droppable,  ///< Would die unseen. With `number`, its parts would.
  };

  /// How many registers it fills.
  int64_t width() const {
    if (code >= Missing) return 0;
    return code != Contents ? 1 : kind == Kind::Dict ? 2 * number : number;
  }

  Code code;
  Kind kind = Kind::Opaque;
  Reg out = 0;
  Reg a = 0;
  Reg b = 0;
  int64_t number = 0;
  py::object constant;
  /// What it found last, which may be dead by now. An `Item` finds that again while the dict has
  /// the same version, and for any command it is worth prefetching.
  mutable void* found = nullptr;
  mutable uint64_t version = 0;
};

/// All that a program can learn about a tensor without an operator.
struct TensorGuard {
  /// With `varying`, it accepts any strides, and any size in those dimensions.
  explicit TensorGuard(py::handle tensor, std::optional<Dimensions> varying = {});
  bool matches(py::handle tensor) const;
  std::string describe() const;

  c10::DispatchKeySet keys;
  caffe2::TypeMeta dtype;
  c10::Device device;
  bool requires_grad;
  bool is_leaf;
  bool is_strided;
  c10::DimVector sizes;
  c10::DimVector strides;
  std::optional<Dimensions> varying;
  std::optional<int> tangent;  ///< What kind it has, if forward-mode AD is on.
};

/// A digest of a class's bases and special methods, which C code uses without a visible lookup.
/// `each` is shown the name and the value of each method.
uint64_t digest_specials(py::handle type,
                         const std::function<void(py::handle, py::handle)>& each = {});

class Guards {
 public:
  explicit Guards(Reg given) : register_count_(given), paths_(given) {}

  Reg new_register() { return register_count_++; }
  Reg register_count() const { return register_count_; }

  Reg load(Command command);
  Reg load_constant(py::handle value) {
    return load({.code = Command::Constant, .constant = borrow(value)});
  }
  Reg load_call(Reg callee, std::vector<Reg> arguments, py::object keywords,
                Command::Code code = Command::Call);
  void check(Command command) { commands_.push_back(std::move(command)); }
  void check_equal(Reg reg, py::handle value) {
    check({.code = Command::Equal, .a = reg, .constant = borrow(value)});
  }
  /// `kept` is the object itself if the guard is to keep it alive, and otherwise null.
  void check_address(Reg reg, py::handle object, py::object kept) {
    check({.code = Command::Address,
           .a = reg,
           .number = address_of(object.ptr()),
           .constant = std::move(kept)});
  }
  void check_tensor(Reg reg, TensorGuard guard);
  void check_number(Reg reg, py::handle example);
  void check_specials(Reg reg, uint64_t digest);
  /// `reg` must hold another object than every other register that was named here.
  void check_distinct(Reg reg, py::handle object);
  /// Wherever a constant was found, an equal one will no longer do.
  void check_identity(py::handle constant);
  /// Notes which commands read a place that the segment also writes to.
  void find_updates(c10::function_ref<bool(const Command&)> is_written);
  /// Says how paths and reports name a register that is given.
  void name(Reg reg, Path path, py::object label);
  /// The way to a register that is given or loaded. It is known until `seal`.
  Path& path(Reg reg) { return paths_[reg]; }
  void seal() { paths_ = {}; }

  /// Fills the registers, and returns the position of the first guard that fails.
  std::optional<size_t> first_failure(Registers& registers) const;
  bool is_cache_miss(size_t position) const {
    return position < commands_.size() && commands_[position].code == Command::Cached;
  }
  bool has_updates() const { return !updates_.empty(); }
  /// Whether one is atomic in eager. That of a tensor is not, since operators release the GIL.
  bool has_atomic_updates() const { return has_atomic_updates_; }
  /// Whether those places still hold what the guards found.
  bool is_current(Registers& registers) const;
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

  Path path_of(const Command& load) const;
  bool run(const Command& command, py::object* registers) const;
  py::object call(const Command& command, const py::object* registers) const;
  bool are_distinct(const Registers& registers) const;

  Reg register_count_;
  std::vector<Path> paths_;
  std::vector<Command> commands_;
  std::vector<size_t> updates_;
  bool has_atomic_updates_ = false;
  std::vector<TensorGuard> tensors_;
  std::vector<Specials> specials_;
  std::vector<std::vector<Reg>> argument_lists_;
  /// With the addresses that the capture saw. Most stay the same, and so distinct.
  std::vector<std::pair<Reg, const PyObject*>> distinct_;
  mutable ska::flat_hash_map<const PyObject*, Reg> distinct_by_address_;
  std::vector<std::pair<Reg, py::object>> labels_;
};

}  // namespace fxx::compile
