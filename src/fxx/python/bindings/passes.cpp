#include <pybind11/stl.h>

#include <ATen/core/function_schema.h>

#include "fxx/ops/traits.h"
#include "fxx/passes/capability.h"
#include "fxx/passes/constants.h"
#include "fxx/passes/elimination.h"
#include "fxx/passes/rewrite.h"
#include "fxx/python/bindings/bindings.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/collector.h"
#include "fxx/python/objects/arguments.h"
#include "fxx/python/objects/attributes.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

/// The effects of the nodes of one graph, with what only Python knows of them.
class GraphEffects {
 public:
  GraphEffects(py::handle graph, py::object root)
      : object_(borrow(graph)),
        graph_(GraphObject::of(graph)),
        analysis_(effects_in(std::move(root))) {}
  explicit GraphEffects(py::handle graph) : GraphEffects(graph, graph.attr("owning_module")) {}

  EffectAnalysis& analysis() { return analysis_; }

  /// Whether a node is wanted for more than its result.
  bool is_pinned(const Node& node) const {
    static const py::handle assumptions = interned("assumptions");
    const py::handle registered = hooks()._side_effectful_functions;
    return graph_.meta_entry(node, assumptions) ||
           (node.opcode() == Opcode::CallFunction && PySet_GET_SIZE(registered.ptr()) > 0 &&
            registered.contains(to_python(node.target())));
  }

  bool is_impure(const Node& node, bool impure_random) {
    Effects effects = analysis_.of(node);
    effects.random = effects.random && impure_random;
    return node.opcode() == Opcode::Placeholder || node.opcode() == Opcode::Output ||
           effects.must_run() || is_pinned(node);
  }

  /// The calls that give the same on every run, and that something else reads.
  py::list constant_results(const py::object& skip) {
    const std::vector<bool> known = find_constants(graph_.graph, analysis_, [&](const Node& node) {
      return node.opcode() != Opcode::Placeholder && !(node.is_call() && is_pinned(node)) &&
             (skip.is_none() || !py::bool_(skip(graph_.wrap(node))));
    });
    py::list results;
    for (const Node& node : graph_.graph.nodes()) {
      bool is_read = false;
      for (const Use& use : node.uses()) is_read |= !known.at(use.user->id());
      if (node.is_call() && known.at(node.id()) && is_read) results.append(graph_.wrap(node));
    }
    return results;
  }

  py::set written(bool unknown_calls_write) {
    const std::vector<bool> flags = analysis_.written_nodes(graph_.graph, unknown_calls_write);
    py::set nodes;
    for (const Node& node : graph_.graph.nodes()) {
      if (flags[node.id()]) nodes.add(graph_.wrap(node));
    }
    return nodes;
  }

  /// Each node that must follow another although it does not read it, after that other.
  py::list ordered_pairs() {
    const Dependencies dependencies = find_dependencies(graph_.graph, analysis_);
    py::list pairs;
    for (const Node& node : graph_.graph.nodes()) {
      const auto& needs = dependencies[node.id()];
      for (const Node* needed : c10::ArrayRef<Node*>(needs).slice(node.inputs().size()))
        pairs.append(py::make_tuple(graph_.wrap(*needed), graph_.wrap(node)));
    }
    return pairs;
  }

  py::list group(const py::list& nodes, bool only_connected) {
    graph_.graph.verify();
    std::vector<bool> supported(graph_.graph.id_limit());
    for (const Node* node : members(nodes)) supported[node->id()] = true;
    py::list groups;
    for (const std::vector<Node*>& group :
         group_supported(graph_.graph, find_dependencies(graph_.graph, analysis_), supported,
                         only_connected ? Grouping::Connected : Grouping::Fewest)) {
      py::list wrapped;
      for (const Node* node : group) wrapped.append(graph_.wrap(*node));
      groups.append(wrapped);
    }
    return groups;
  }

  void gather(const py::list& lists) {
    graph_.graph.verify();
    std::vector<std::vector<Node*>> groups;
    for (const py::handle nodes : lists) groups.push_back(members(nodes));
    fxx::gather(graph_.graph, find_dependencies(graph_.graph, analysis_), groups);
  }

 private:
  std::vector<Node*> members(py::handle nodes) const {
    std::vector<Node*> found;
    for (const py::handle node : nodes)
      graph_.graph.require_member(*found.emplace_back(NodeObject::of(node).node));
    return found;
  }

  py::object object_;
  GraphObject& graph_;
  EffectAnalysis analysis_;
};

bool remove_dead_code(py::handle self, const py::object& is_impure) {
  GraphObject& graph = GraphObject::of(self);
  GraphEffects effects(self);
  return eliminate_dead_code(graph.graph, [&](Node& node) -> bool {
    return is_impure.is_none() ? effects.is_impure(node, /*impure_random=*/true)
                               : static_cast<bool>(py::bool_(is_impure(graph.wrap(node))));
  });
}

bool remove_common_subexpressions(py::handle self, const py::object& keep) {
  GraphObject& graph = GraphObject::of(self);
  GraphEffects effects(self);
  graph.graph.verify();
  return eliminate_common_subexpressions(graph.graph, effects.analysis(), [&](Node& node) {
    return effects.is_pinned(node) || (!keep.is_none() && py::bool_(keep(graph.wrap(node))));
  });
}

/// One search for a pattern in a graph. `matcher` is a
/// `fxx.passes.utils.matcher_utils.SubgraphMatcher`.
class Search {
 public:
  Search(py::handle matcher, py::handle graph, const std::string& name_part)
      : matcher_(matcher),
        graph_(GraphObject::of(graph)),
        pattern_(GraphObject::of(matcher.attr("pattern"))) {
    const auto option = [&](const char* name) -> bool { return py::bool_(matcher.attr(name)); };
    const auto same_attribute = [this](Node& wanted, Node& found) -> bool {
      return py::bool_(
          matcher_.attr("_match_attributes")(pattern_.wrap(wanted), graph_.wrap(found)));
    };
    graph_.graph.verify();
    matches_ =
        find_matches(graph_.graph, pattern_.graph,
                     {option("any_spelling"), option("ignore_literals"), option("match_output"),
                      option("match_placeholder"), name_part, same_attribute});
  }

  py::list report_matches() {
    if (py::bool_(matcher_.attr("remove_overlapping_matches")))
      remove_overlaps(matches_, graph_.graph);
    py::list reports;
    for (const Match& match : matches_) reports.append(report(match));
    return reports;
  }

  /// Gives `make(anchor, nodes_map, new_nodes)` for each match that `accept` let through. Both it
  /// and `choose`, which gives a match's replacement, may be None.
  py::list replace(const py::object& replacement, const py::object& choose,
                   const py::object& accept, const py::object& make) {
    const CollectorPause pause;
    GraphEffects effects(graph_.object());
    Rewriter rewriter(graph_.graph, pattern_.graph, effects.analysis());
    std::erase_if(matches_, [&](const Match& match) { return !rewriter.can_replace(match); });
    remove_overlaps(matches_, graph_.graph);
    if (!accept.is_none())
      std::erase_if(matches_,
                    [&](const Match& match) { return !py::bool_(accept(report(match))); });

    // Everything that may fail comes before the first edit.
    std::vector<py::object> chosen;
    if (choose.is_none()) rewriter.check_fits(GraphObject::of(replacement).graph);
    for (const Match& match : choose.is_none() ? std::span<const Match>() : matches_) {
      rewriter.check_fits(GraphObject::of(chosen.emplace_back(choose(report(match)))).graph);
    }
    py::list results;
    for (Match& match : matches_) {
      GraphObject& source = GraphObject::of(chosen.empty() ? replacement : chosen[results.size()]);
      const std::vector<Node*> created = rewriter.replace(
          match, source.graph,
          [&](const Node& node, Graph::NodeMap map) { return graph_.copy(source, node, map); });
      py::list nodes;
      for (const Node* node : created) nodes.append(graph_.wrap(*node));
      results.append(make(pattern_.wrap(*match.pairs.front().pattern), nodes_map(match), nodes));
    }
    return results;
  }

 private:
  py::dict nodes_map(const Match& match) {
    py::dict map;
    for (const auto& [pattern, found] : match.pairs)
      map[pattern_.wrap(*pattern)] = to_python(found, graph_);
    return map;
  }
  py::object report(const Match& match) { return matcher_.attr("_describe")(nodes_map(match)); }

  py::handle matcher_;
  GraphObject& graph_;
  GraphObject& pattern_;
  std::vector<Match> matches_;
};

}  // namespace

void bind_passes(py::module_& module) {
  const auto member = [](py::handle node) -> const Node& { return *NodeObject::of(node).node; };
  py::class_<GraphEffects>(module, "Effects")
      .def(py::init<py::handle, py::object>())
      .def("is_impure", [member](GraphEffects& self, py::handle node,
                                 bool random) { return self.is_impure(member(node), random); })
      .def("is_pure",
           [member](GraphEffects& self, py::handle node) {
             return self.analysis().of(member(node)).is_pure() && !self.is_pinned(member(node));
           })
      .def("is_repeatable",
           [member](GraphEffects& self, py::handle node) {
             return self.analysis().of(member(node)).is_pure();
           })
      .def("writes", [member](GraphEffects& self,
                              py::handle node) { return self.analysis().of(member(node)).writes; })
      .def("may_alias",
           [member](GraphEffects& self, py::handle node) {
             return self.analysis().of(member(node)).result == Effects::Result::Alias;
           })
      .def("ordered_pairs", &GraphEffects::ordered_pairs)
      .def("group", &GraphEffects::group)
      .def("gather", &GraphEffects::gather)
      .def("constant_results", &GraphEffects::constant_results)
      .def("written", &GraphEffects::written);
  module.def("operation_effects", [](std::string_view name) {
    const Effects effects = effects_of_operation(name);
    return py::make_tuple(effects.writes, effects.random, effects.result == Effects::Result::Fresh);
  });
  module.def("fold_norm", [](py::handle layer_bias, const py::tuple& statistics, double epsilon) {
    const auto tensor = [](py::handle value) {
      return value.is_none() ? at::Tensor() : as_tensor(value);
    };
    const BatchNorm norm{tensor(statistics[0]), tensor(statistics[1]), tensor(statistics[2]),
                         tensor(statistics[3]), epsilon};
    return py::make_tuple(to_python(norm.scale()), to_python(norm.folded_bias(tensor(layer_bias))));
  });
  module.def("operator_table", names_in_table);
  module.def("call_effects", [](std::string_view name, const py::tuple& values) {
    const Operator& op = Operator::named(name);
    const Stack arguments = elements_of(to_ivalue(values)).vec();
    TORCH_CHECK_VALUE(arguments.size() == op.schema().arguments().size(), "wrong number of values");
    const Positions written = written_arguments(op, arguments);
    return py::dict(py::arg("written") = std::vector(written.begin(), written.end()),
                    py::arg("may_alias") = may_alias(op), py::arg("draws") = draws(op, arguments),
                    py::arg("views_or_copies") = has_trait(op, Trait::ViewsOrCopies),
                    py::arg("gives_contiguous") = has_trait(op, Trait::GivesContiguous));
  });
  module.def("eliminate_dead_code", remove_dead_code);
  module.def("eliminate_common_subexpressions", remove_common_subexpressions);
  module.def("find_matches",
             [](py::handle matcher, py::handle graph, const std::string& name_part) {
               return Search(matcher, graph, name_part).report_matches();
             });
  module.def("replace_matches",
             [](py::handle matcher, py::handle graph, const std::string& name_part,
                const py::object& replacement, const py::object& choose, const py::object& accept,
                const py::object& make) {
               return Search(matcher, graph, name_part).replace(replacement, choose, accept, make);
             });
}

}  // namespace fxx
