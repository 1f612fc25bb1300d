#pragma once

namespace fxx::compile {

/// The right to put tracked numbers into the user's objects. One capture has it at a time, or one
/// would take the other's numbers for constants. A capture that does not get it lets no number
/// vary.
class Turn {
 public:
  Turn() {
    mine = got_;
    taken = true;
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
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
