#include "fxx/python/cpython/checks.h"

#include <c10/util/flat_hash_map.h>

namespace fxx {
namespace {

enum class Verdict : uint8_t { GoesOn, Raises, Fails };

const Instruction& past_jumps(const Bytecode& code, int offset) {
  const Instruction* at = &code.at(offset);
  for (int hops = 0; at->op == Op::Jump && hops < 8; ++hops) at = &code.at(at->target);
  return *at;
}

/// Whether every path from `start` ends in a raise or at `join`, which may be null.
template <class Allowed>
bool ends_in_raise_or(const Bytecode& code, const Instruction& start, const Instruction* join,
                      const Allowed& allowed) {
  ska::flat_hash_set<const Instruction*> seen = {join};
  const int ending = join != nullptr ? returned_constant(code, *join) : -1;
  bool raises = false;
  for (std::vector<const Instruction*> pending = {&start}; !pending.empty();) {
    const Instruction* at = pending.back();
    pending.pop_back();
    if (!seen.insert(at).second || (ending >= 0 && returned_constant(code, *at) == ending))
      continue;
    if (at->op == Op::Return || at->op == Op::Yield) return false;
    const Verdict verdict = allowed(*at);
    if (verdict == Verdict::Fails) return false;
    if (verdict == Verdict::Raises) {
      raises = true;
      continue;
    }
    if (at->target >= 0) pending.push_back(&code.at(at->target));
    if (at->op != Op::Jump) pending.push_back(code.after(*at));
  }
  return raises;
}

bool only_raises(const Bytecode& code, const Instruction& start) {
  return ends_in_raise_or(code, start, nullptr, [&](const Instruction& at) {
    // Going round an enclosing loop is no failure, even if that loop ends in a raise.
    if (at.offset < start.offset) return Verdict::Fails;
    return at.op == Op::Raise ? Verdict::Raises : Verdict::GoesOn;
  });
}

bool only_checks(const Bytecode& code, const Instruction& start, const Instruction& join) {
  return ends_in_raise_or(code, start, &join, [&](const Instruction& at) {
    if (only_raises(code, at)) return Verdict::Raises;
    const bool drops_result =
        at.op == Op::Drop && at.offset > 0 &&
        (code.at(at.offset - 2).op == Op::Call || code.at(at.offset - 2).op == Op::CallSpread);
    return drops_result || at.op == Op::StoreAttr || at.op == Op::StoreOther || at.op == Op::Loop
               ? Verdict::Fails
               : Verdict::GoesOn;
  });
}

}  // namespace

int returned_constant(const Bytecode& code, const Instruction& at) {
  const bool returns =
      at.op == Op::LoadConstant ? code.after(at)->op == Op::Return : at.op == Op::Return && at.flag;
  if (!returns) return -1;
  return (2 * at.arg) + (at.op == Op::LoadConstant && at.flag ? 1 : 0);
}

std::optional<Check> find_check(const Bytecode& code, const Instruction& instruction) {
  const Instruction* at = &instruction;
  bool negated = at->op == Op::Contains && at->flag;
  if (at->op == Op::Compare || at->op == Op::Contains) at = code.after(*at);
  for (; at->op == Op::Keep || at->op == Op::Not; at = code.after(*at))
    negated ^= at->op == Op::Not;
  if (at->op != Op::JumpIf) return std::nullopt;

  const Instruction& taken = past_jumps(code, at->target);
  const Instruction& skipped = past_jumps(code, code.after(*at)->offset);
  const bool takes = at->flag != negated;
  if (only_raises(code, skipped)) return Check{takes};
  if (only_raises(code, taken)) return Check{!takes};
  if (only_checks(code, skipped, taken)) return Check{!takes, taken.offset};
  if (only_checks(code, taken, skipped)) return Check{takes, skipped.offset};
  return std::nullopt;
}

}  // namespace fxx
