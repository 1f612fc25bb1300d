// The rest of a call, as plain data: where each of its frames stands, and what they hold.
#pragma once

#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <deque>
#include <memory>

#include "fxx/python/cpython/bytecode.h"
#include "fxx/python/cpython/frames.h"

namespace fxx {

/// What a frame does with the outcome of the frame that it has called.
enum class Wait : uint8_t {
  Nothing,  ///< It is the innermost, and its instruction has not begun.
  Return,   ///< That is the result of its call.
  Next,     ///< It called `next` on that generator.
  Loop,     ///< It loops over that generator.
  Send,     ///< It yields from that generator.
};

/// A frame's position, with those of its callers. Equal places are one object.
struct ResumePoint {
  /// A frame's slots are its function, its generator or null, its variables, and its stack.
  static constexpr size_t kFirstVariable = 2;

  const ResumePoint* caller;
  const Bytecode* code;
  const Instruction* instruction;
  Wait wait;
  size_t id;  ///< They count from 1.
  size_t first_slot;
  size_t first_of_stack;
  size_t end_slot;
  mutable py::object stub;  ///< Code that runs this instruction and no other.
};

class ResumePoints {
 public:
  const ResumePoint& find(const ResumePoint* caller, py::handle code, int offset, Wait wait);
  const Bytecode& decoded(py::handle code);

 private:
  using Key = std::tuple<const ResumePoint*, const Instruction*, Wait>;
  struct Hash {
    size_t operator()(const Key& key) const {
      const auto [caller, instruction, wait] = key;
      return (std::hash<const void*>()(caller) * 31) + std::hash<const void*>()(instruction) +
             static_cast<size_t>(wait);
    }
  };

  std::deque<ResumePoint> places_;
  ska::flat_hash_map<Key, const ResumePoint*, Hash> by_key_;
  ska::flat_hash_map<const PyObject*, std::unique_ptr<const Bytecode>> codes_;
};

using Slots = c10::SmallVector<py::object, 32>;

struct Continuation {
  /// Adds a frame that the innermost one has called.
  void push(const ResumePoint& at, const Frame& frame);

  const ResumePoint* place = nullptr;  ///< Null if there is no frame.
  Slots slots;                         ///< Of all frames, outermost first.
};

}  // namespace fxx
