// The operators that take functions: `cond`, `while_loop` and `map` get subgraphs.
#include "fxx/ir/refusal.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/export/handlers/handlers.h"
#include "fxx/python/export/module/exported_module.h"
#include "fxx/record/control_flow.h"

namespace fxx::handlers {
namespace {

/// The shape that several trees must have, which is that of the first.
class Shape {
 public:
  explicit Shape(std::string subject) : subject_(std::move(subject)) {}

  Stack flatten(py::handle tree) {
    Leaves leaves;
    try {
      if (spec_) {
        spec_->match(tree, leaves);
      } else {
        spec_ = TreeSpec::flatten(tree, "", leaves);
      }
    } catch (const InputError&) {
      refuse(Reason::UnlikeResults, subject_);
    }
    return to_values(leaves);
  }

  py::object unflatten(const Stack& values) const {
    return spec_ ? spec_->rebuild(values) : py::none();
  }

 private:
  std::string subject_;
  std::optional<TreeSpec> spec_;
};

py::object run_branch(py::handle predicate, py::handle then, py::handle otherwise,
                      py::handle operands) {
  Shape results("the branches of a cond");
  const py::tuple args = operands ? py::tuple(borrow(operands)) : py::tuple();
  const auto take = [&](py::handle function) {
    return [&, function](const Stack&) { return results.flatten(call_python(function, args)); };
  };
  return results.unflatten(cond(to_ivalue(predicate), take(then), take(otherwise)));
}

py::object run_loop(py::handle condition, py::handle body, py::handle carried,
                    const py::tuple& operands) {
  const std::string subject = "what a while_loop is given and what its body returns";
  Shape given(subject);
  Shape results(subject);
  const auto run = [&](py::handle function, const Stack& values) {
    return call_python(function, py::tuple(given.unflatten(values)) + operands);
  };
  return results.unflatten(while_loop(
      [&](const Stack& values) { return Shape(subject).flatten(run(condition, values)); },
      [&](const Stack& values) { return results.flatten(run(body, values)); },
      given.flatten(carried)));
}

}  // namespace

py::object branch(Recorder& /*recorder*/, const Intercepted& call) {
  const std::array given = {call.argument(0, "pred"), call.argument(1, "true_fn"),
                            call.argument(2, "false_fn")};
  if (!std::ranges::all_of(given, &py::handle::operator bool)) return call.proceed();
  return run_branch(given[0], given[1], given[2], call.argument(3, "operands"));
}

py::object branch_operator(Recorder& /*recorder*/, const Intercepted& call) {
  return run_branch(call.args[1], call.args[2], call.args[3], call.args[4]);
}

py::object loop(Recorder& /*recorder*/, const Intercepted& call) {
  const std::array given = {call.argument(0, "cond_fn"), call.argument(1, "body_fn"),
                            call.argument(2, "carried_inputs")};
  if (!std::ranges::all_of(given, &py::handle::operator bool)) return call.proceed();
  return run_loop(given[0], given[1], given[2], py::tuple());
}

py::object loop_operator(Recorder& /*recorder*/, const Intercepted& call) {
  return run_loop(call.args[1], call.args[2], call.args[3], py::tuple(call.args[4]));
}

py::object map(Recorder& /*recorder*/, const Intercepted& call) {
  if (call.args.size() < 2) return call.proceed();
  Shape mapped("the rows of a map");
  Shape results("the results of a map");
  const py::tuple operands = call.args[py::slice(2, std::nullopt, std::nullopt)];
  const auto body = [&](const Stack& rows) {
    return results.flatten(call.args[0](mapped.unflatten(rows), *operands));
  };
  return results.unflatten(map_rows(body, mapped.flatten(call.args[1])));
}

py::object higher_order(Recorder& /*recorder*/, const Intercepted& call) {
  if (is_in_transform()) return call.proceed();
  const py::object kernel = hooks().kernel_of_higher_order(call.args[0]);
  if (kernel.is_none())
    refuse(Reason::UnsupportedCall, "the operator '" + std::string(py::str(call.args[0])) + "'");
  return call_python(kernel, call.args[py::slice(1, std::nullopt, std::nullopt)], call.kwargs);
}

}  // namespace fxx::handlers
