#include "fxx/plan/partition.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <unordered_set>

#include "fxx/ir/words.h"
#include "fxx/passes/dequantization.h"
#include "fxx/passes/effects.h"
#include "fxx/plan/rule.h"
#include "fxx/plan/update_chains.h"
#include "fxx/record/operator_facts.h"

namespace fxx::plan {
namespace {

/// Their answers follow from sizes, strides and dtypes.
constexpr Words kLayoutQueries("sym_size sym_numel sym_stride sym_is_contiguous");
constexpr Words kLayoutChecks(
    "fxx.expect.default fxx.expect_rank.default aten._assert_tensor_metadata.default");

const OperatorFacts& facts_of(const Operator& op) {
  thread_local std::unordered_map<const Operator*, OperatorFacts> known;
  return known.try_emplace(&op, op).first->second;
}

bool has_kernel(const Node& node) {
  const Operator* op = pure_operator_of(node);
  return op != nullptr && !may_alias(*op) && Rules::find(*op) != nullptr;
}

class Partitioner {
 public:
  explicit Partitioner(const Program& program)
      : sized_by_data_(program.sized_by_data.begin(), program.sized_by_data.end()),
        overridden_(program.overridden.begin(), program.overridden.end()),
        trains_(program.training == true),
        part_of_(program.graph->id_limit(), kNoPart) {
    const std::vector<Region> chains =
        overridden_.empty() ? find_update_chains(*program.graph) : std::vector<Region>();
    auto chain = chains.begin();
    for (Node* node = program.graph->root()->next(); node != program.graph->root();
         node = node->next()) {
      if (chain != chains.end() && chain->nodes.front() == node) {
        node = parts_.emplace_back(Part{.region = *chain++, .is_update = true}).region.nodes.back();
      } else if (node->opcode() != Opcode::Placeholder) {
        add(*node);
      }
    }
  }

  std::vector<Part> take() && {
    for (Part& part : parts_) part.is_pure = part.is_pure && is_worth_planning(part.region);
    return std::move(parts_);
  }

 private:
  static constexpr size_t kNoPart = -1;
  /// Nothing for a node that a region may hold.
  using Obstacle = std::optional<std::string_view>;

  void add(Node& node) {
    const Obstacle obstacle = find_obstacle(node);
    if (obstacle || parts_.empty() || !parts_.back().is_pure)
      parts_.push_back({.obstacle = obstacle.value_or(""), .is_pure = !obstacle});
    parts_.back().region.nodes.push_back(&node);
    if (!obstacle) part_of_[node.id()] = parts_.size() - 1;
  }

  bool is_in_open_region(const Node* node) const {
    return node != nullptr && !parts_.empty() && part_of_[node->id()] == parts_.size() - 1;
  }

  /// A number that sizes do not decide may be another on each call, and would need a plan of its
  /// own.
  bool reads_free_number(const Node& node) const {
    return std::ranges::any_of(node.inputs(), [&](const Use& use) {
      return use.value->value.number() != nullptr && part_of_[use.value->id()] == kNoPart;
    });
  }

  /// Whether the region has made the tensor that a call writes to, and only the call gives it on.
  bool writes_privately(const Node& call) const {
    const auto is_new = [](const Node& node) {
      const Operator* op = pure_operator_of(node);
      return op != nullptr ? !may_alias(*op) : operation_of(node) == "batch_norm";
    };
    const Node* target = call.args().front().node();
    if (!is_in_open_region(target) || !is_new(*target)) return false;
    // NOLINTNEXTLINE(readability-use-anyofallof): a Chain is no standard range.
    for (const Use& use : target->uses()) {
      if (use.user != &call && !(is_in_open_region(use.user) && is_new(*use.user))) return false;
    }
    return true;
  }

  Obstacle find_obstacle(const Node& node) const {
    const auto unless = [](bool is_harmless) { return is_harmless ? Obstacle() : Obstacle(""); };
    const auto first = [&] { return node.args().front().node(); };
    if (!node.is_call()) return "";
    if (const std::optional<Builtin> builtin = builtin_of(node)) {
      return unless(builtin == Builtin::GetItem
                        ? is_in_open_region(first())
                        : is_arithmetic(*builtin) && !reads_free_number(node));
    }
    const Operator* op = operator_of(node);
    if (op == nullptr) return "it runs Python";
    if (overridden_.contains(&node)) return "a tensor subclass handles it";
    if (kLayoutChecks.contains(op->path()) || kLayoutQueries.contains(operation_of(node)))
      return unless(!reads_free_number(node));
    if (op->path() == "fxx.expect_count.default") return unless(is_in_open_region(first()));
    // Whether a call has returned its own argument. Any two others may be one in the next call.
    if (op->path() == "fxx.expect_same.default") {
      return unless(is_in_open_region(first()) &&
                    std::ranges::count(first()->inputs(), node.args()[1].node(), &Use::value) > 0);
    }
    return find_obstacle(node, facts_of(*op));
  }

  Obstacle find_obstacle(const Node& node, const OperatorFacts& facts) const {
    if (facts.op->path().starts_with("fxx.") || facts.op->schema().returns().empty()) return "";
    if (!facts.is_aten && !is_whole_dequantization(node)) return "it is a custom operator";
    if (draws(node)) return "it draws random numbers";
    if (facts.is_query || facts.reads_data) return "it gives Python a number";
    if (sized_by_data_.contains(&node)) return "the data decides its sizes";
    if (has_trait(node, Trait::SeesMemory)) return "it depends on how memory is laid out";
    if (reads_free_number(node)) return "it takes a number that varies";
    if (trains_ && is_bookkeeping(node)) return std::nullopt;
    if (!written_arguments(node).empty() && !(pure_operator_of(node) && writes_privately(node)))
      return "it writes to a tensor that is seen elsewhere";
    return std::nullopt;
  }

  std::unordered_set<const Node*> sized_by_data_;
  std::unordered_set<const Node*> overridden_;
  bool trains_;
  std::vector<size_t> part_of_;  ///< By id, for the nodes of regions.
  std::vector<Part> parts_;
};

}  // namespace

bool is_worth_planning(const Region& region) {
  size_t count = 0;
  return std::ranges::any_of(region.nodes, [&](const Node* node) {
    return has_kernel(*node) &&
           (++count > 1 || !pure_operator_of(*node)->handle().hasTag(at::Tag::pointwise));
  });
}

bool is_bookkeeping(const Node& node) {
  const Positions written = written_arguments(node);
  const bool counts =
      operation_of(node) == "add_" && node.inputs().size() == 1 && node.uses().empty();
  return !written.empty() && (counts || operation_of(node) == "batch_norm") &&
         std::ranges::all_of(written, [&](size_t position) {
           const Node* target = given_argument(node, position)->node();
           return target != nullptr && !target->is_call() && target->user_count() == 1;
         });
}

std::vector<Part> partition(const Program& program) { return Partitioner(program).take(); }

const Operator* pure_operator_of(const Node& node) {
  const Operator* op = operator_of(node);
  if (op == nullptr) return op;
  if (!op->schema().is_mutable()) return written_arguments(node).empty() ? op : nullptr;
  thread_local ska::flat_hash_map<const Operator*, const Operator*> twins;
  const auto [found, is_new] = twins.emplace(op, nullptr);
  if (is_new && op->schema().name().ends_with('_') && !facts_of(*op).changes_shape) {
    const Operator* twin = functional_twin(*op);
    if (twin != nullptr && Rules::find(*twin) != nullptr) found->second = twin;
  }
  return found->second;
}

}  // namespace fxx::plan
