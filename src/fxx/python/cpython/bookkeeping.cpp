#include "fxx/python/cpython/bookkeeping.h"

#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/python/cpython/checks.h"

namespace fxx {
namespace {

constexpr Words kOutput(
    "print write flush debug info warning warning_once warn error critical log add_scalar");
constexpr Words kCollecting("append appendleft extend add update pop popleft clear");

/// The instructions of a simple statement, or of one condition of an `if`.
using Clause = std::vector<const Instruction*>;

bool ends_clause(const Instruction& at) {
  return at.op == Op::Drop || at.op == Op::StoreAttr || at.op == Op::StoreOther ||
         at.op == Op::Return || at.op == Op::Yield || at.op == Op::Raise || at.target >= 0;
}

Clause clause_from(const Bytecode& code, const Instruction& first) {
  Clause clause = {&first};
  while (!ends_clause(*clause.back()) && code.after(*clause.back()) != nullptr)
    clause.push_back(code.after(*clause.back()));
  return clause;
}

std::string_view name_text(const Bytecode& code, const Instruction& at) {
  return code.name(at.arg).cast<std::string_view>();
}

bool loads_self(const Instruction& at) {
  const auto [first, second] = variables_of(at);
  return at.touch == Touch::Nothing && (second.index >= 0 ? second : first).index == 0;
}

/// The position after `self.a.b`, if that begins at `start`. Otherwise 0.
size_t end_of_path(const Clause& clause, size_t start) {
  if (!loads_self(*clause[start])) return 0;
  size_t end = start + 1;
  while (end < clause.size() && clause[end]->op == Op::LoadAttr) ++end;
  return end;
}

/// For an assignment or a deletion.
bool add_store(const Bytecode& code, const Clause& clause, Bookkeeping& found) {
  const Instruction& store = *clause.back();
  const bool is_item = store.touch == Touch::StoreItem || store.touch == Touch::DeleteItem;
  if (!is_item && store.op != Op::StoreAttr) return false;
  // The target of `+=` comes first, and any other comes last.
  const bool is_augmented = std::ranges::count(clause, Touch::InPlace, &Instruction::touch) > 0;
  for (size_t start = 0; start < (is_augmented ? 1 : clause.size()); ++start) {
    const size_t end = end_of_path(clause, start);
    if (end == 0 || (!is_augmented && end + (is_item ? 2 : 1) != clause.size())) continue;
    const bool is_direct = end == start + 1;
    if (is_item && is_direct) return false;
    found.changed.push_back(code.name(is_item ? clause[end - 1]->arg : store.arg));
    found.roots.push_back(code.name(is_direct ? store.arg : clause[start + 1]->arg));
    return true;
  }
  return false;
}

/// For a call whose result is dropped.
bool add_call(const Bytecode& code, const Clause& clause, Bookkeeping& found) {
  const int base = clause.front()->depth;
  std::string_view callee;
  for (const Instruction* at : clause) {
    // The callee takes two places on the stack, and its arguments lie above those.
    if (at->touch == Touch::LoadGlobal ? at->depth == base
                                       : at->op == Op::LoadAttr && at->depth <= base + 2) {
      callee = name_text(code, *at);
    }
  }
  if (kOutput.contains(callee)) return true;
  const size_t end = end_of_path(clause, 0);
  if (end < 3 || !kCollecting.contains(callee)) return false;
  found.changed.push_back(code.name(clause[end - 2]->arg));
  found.roots.push_back(code.name(clause[1]->arg));
  return true;
}

bool add_clause(const Bytecode& code, const Clause& clause, Bookkeeping& found) {
  const auto writes_to_tensor = [&](const Instruction* at) {
    return at->op == Op::LoadAttr && name_text(code, *at).ends_with('_') &&
           !name_text(code, *at).ends_with("__");
  };
  if (std::ranges::any_of(clause, writes_to_tensor)) return false;
  const Instruction& last = *clause.back();
  if (last.target >= 0) return last.op != Op::Loop && last.target > last.offset;
  return last.op == Op::Drop ? add_call(code, clause, found) : add_store(code, clause, found);
}

}  // namespace

std::optional<Bookkeeping> find_bookkeeping(const Bytecode& code, const Instruction& instruction) {
  const Instruction* at = &instruction;
  while (at->offset > 0 && !at->starts && !ends_clause(code.at(at->offset - 2)))
    at = &code.at(at->offset - 2);
  const int base = at->depth;
  Bookkeeping found;
  for (int end = at->offset + 1; at->offset < end;) {
    const Clause clause = clause_from(code, *at);
    const Instruction* next = code.after(*clause.back());
    // At the end of a function, each arm has its own copy of the `return`.
    const int ending = returned_constant(code, *at);
    if (ending >= 0 && next != nullptr && next->offset == end &&
        ending == returned_constant(code, *next)) {
      return found;
    }
    // A jump inside an expression leaves values on the stack.
    if (at->depth != base || !add_clause(code, clause, found)) return std::nullopt;
    end = std::max(end, clause.back()->target);
    at = next;
    if (at == nullptr) return std::nullopt;
  }
  return at->depth == base ? std::optional(std::move(found)) : std::nullopt;
}

}  // namespace fxx
