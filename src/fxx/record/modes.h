// Grad mode and autocast. Changing them emits no operator, so graphs have operators of fxx's own:
//
//   saved = fxx.enter_grad_mode(False)               ...   fxx.exit_grad_mode(saved)
//   saved = fxx.enter_autocast('cpu', torch.half)    ...   fxx.exit_autocast('cpu', saved)
//
// Outside such a pair a graph runs in whatever modes its caller has set.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fxx/ir/graph.h"

namespace fxx {

/// Grad mode, or autocast on one type of device. Its whole state fits an integer.
struct Mode {
  std::optional<c10::DeviceType> autocast_device;

  static Mode grad() { return {}; }
  static Mode autocast(const std::string& device_type);

  int64_t read() const;
  void write(int64_t state) const;
  bool operator==(const Mode&) const = default;
};

/// The states of all modes on this thread.
class ModeStates {
 public:
  ModeStates();

  /// Puts this thread back as it was.
  void restore() const;
  /// Whether operators would now be cast as they were then.
  bool autocast_unchanged() const;
  bool operator==(const ModeStates&) const = default;

 private:
  friend class ModeTracker;
  c10::SmallVector<std::pair<Mode, int64_t>, 12> states_;
  size_t pushed_settings_;
};

/// Autocast caches its casts of weights, and must forget those of fake ones.
void clear_autocast_cache();

/// Adds the nodes that make a graph change modes where the program did.
class ModeTracker {
 public:
  using Append = std::function<Node*(const Operator&, Arguments)>;
  explicit ModeTracker(Append append) : append_(std::move(append)) {}

  /// A block has set `mode`, if only to the state it had: a later caller's state may differ.
  void entered(const void* block, Mode mode);
  /// The latest `block` has put its mode back.
  void exited(const void* block);
  /// Catches up with changes that nobody announced, such as those of C++ guards.
  void sync();

  /// Takes the present states to be those that the graph is called in.
  void start_over() { expected_ = {}; }

  /// Whether the program has set `mode` itself, so that the caller's has no say.
  bool is_set(Mode mode) const;
  /// While it is set, changes leave no trace in the graph.
  bool muted = false;

 private:
  struct Scope {
    const void* block;  ///< Null if it was not announced.
    Mode mode;
    int64_t before;
    Node* entry;
  };
  int64_t& expected(Mode mode);
  void leave(std::vector<Scope>::iterator scope);

  Append append_;
  ModeStates expected_;
  std::vector<Scope> scopes_;
};

}  // namespace fxx
