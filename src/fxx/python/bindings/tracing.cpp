#include <pybind11/stl.h>

#include "fxx/python/bindings/bindings.h"
#include "fxx/python/cpython/collector.h"
#include "fxx/python/export/handlers/interceptors.h"
#include "fxx/python/objects/graph_object.h"
#include "fxx/python/trace/builder.h"
#include "fxx/python/trace/dispatch_tracer.h"
#include "fxx/python/trace/proxy.h"
#include "fxx/python/trace/session.h"

namespace fxx {
namespace {

/// Between `enter` and `leave`, this thread's operators give fake tensors and change no real one.
/// The fakes, grad mode and autocast carry over from one such stretch to the next.
class FakeRun {
 public:
  FakeRun() { recorder_.suspend(); }

  void enter() {
    outer_modes_ = {};
    modes_.restore();
    interceptors_.emplace();
    recorder_.resume();
  }
  void leave() {
    recorder_.suspend();
    interceptors_.reset();
    modes_ = {};
    outer_modes_.restore();
  }

 private:
  Graph scratch_;
  PythonHost host_;
  Recorder recorder_{scratch_, host_};
  std::optional<Interceptors> interceptors_;
  ModeStates modes_;
  ModeStates outer_modes_;
};

py::object or_none(const py::object& object) { return object ? object : py::none(); }

NodeRequest request(py::handle kind, py::handle target, const py::object& args,
                    const py::object& kwargs, py::handle name, py::handle type) {
  return {parse_opcode(kind),
          target,
          args.is_none() ? py::tuple() : py::tuple(args),
          kwargs.is_none() ? py::dict() : py::dict(kwargs),
          name,
          type};
}

/// Python names a session by its tracer, and so can never reach one that has ended.
TraceSession& session_of(py::handle tracer) {
  TraceSession* session = TraceSession::of(tracer);
  TORCH_CHECK(session != nullptr, "this tracer is not tracing on this thread");
  return *session;
}

template <bool kOn>
py::object call_switched(py::handle function, const py::args& args, const py::kwargs& kwargs) {
  const Stepper::Switch watching(kOn);
  return call_python(function, args, kwargs);
}

void bind_defaults(py::module_& module) {
  using Object = const py::object&;
  module.def("create_node", [](Object tracer, Object kind, Object target, Object args,
                               Object kwargs, Object name, Object type) {
    return defaults::create_node(tracer, request(kind, target, args, kwargs, name, type));
  });
  module.def("create_proxy", [](Object tracer, Object kind, Object target, Object args,
                                Object kwargs, Object name, Object type, Object factory) {
    return defaults::create_proxy(tracer, request(kind, target, args, kwargs, name, type), factory);
  });
  module.def("create_arg", defaults::create_arg);
  module.def(
      "call_module", [](Object tracer, Object callee, Object forward, Object args, Object kwargs) {
        return defaults::call_module(tracer, callee, forward, py::tuple(args), py::dict(kwargs));
      });
  module.def("is_leaf_module", defaults::is_leaf_module);
}

void bind_session(py::module_ module) {
  using Tracer = py::handle;
  module.def("open",
             [](Tracer tracer, py::handle root, py::handle policy, const py::function& work) {
               const Stepper::Switch off(false);  // This may be part of another trace.
               const CollectorPause pause;
               ChangingValues changing(policy.attr("varies"));
               py::object result;
               {
                 const TraceSession session(tracer, root, policy, changing);
                 result = work();
                 changing.finish();
               }
               if (const auto source = changing.lasting_source())
                 refuse_trace(py::make_tuple(source->reason, source->subject, source->line));
               return result;
             });
  module.def("run", [](Tracer tracer, py::handle function, const py::tuple& args, py::handle mode) {
    return session_of(tracer).run(function, args, mode);
  });
  module.def("settle_augmented", [](Tracer tracer) { session_of(tracer).settle_augmented(); });
  module.def("path_of", [](Tracer tracer, py::handle member) {
    const TraceSession* session = TraceSession::of(tracer);
    return or_none(session != nullptr ? session->path_of(member) : py::object());
  });
  module.def("held_at", [](Tracer tracer, py::handle tensor) {
    return session_of(tracer).snapshot().path_of(tensor);
  });
  module.def("changes", [](Tracer tracer) {
    py::list changes;
    for (const auto& [path, before, after, sequence_length] :
         session_of(tracer).snapshot().changes())
      changes.append(py::make_tuple(path, or_none(before), or_none(after)));
    return changes;
  });
  module.def("reads", [](Tracer tracer, py::handle owner, py::handle name) {
    return session_of(tracer).reads(owner, name);
  });
  module.def("note_text", [](Tracer tracer) { session_of(tracer).note_text(); });
  module.def("note_use", [](Tracer tracer, py::handle value) {
    session_of(tracer).changing().note_use(value);
  });
  module.def("is_changing", [](Tracer tracer, py::handle value) {
    return session_of(tracer).changing().is_changing(value);
  });
  module.def("note_changing",
             [](Tracer tracer, py::handle value, std::string reason, py::handle owner) {
               return session_of(tracer).changing().add_source(value, std::move(reason), owner);
             });
  module.def("note_write", [](Tracer tracer, py::handle tensor, bool accumulates) {
    session_of(tracer).changing().note_write(tensor, accumulates);
  });
  module.def("module_stack", [](Tracer tracer) {
    const TraceSession* session = TraceSession::of(tracer);
    return module_stack(session != nullptr ? session->module_call().get() : nullptr);
  });
  module.def("enter_mode", [](Tracer tracer, py::handle block,
                              const std::optional<std::string>& autocast_device) {
    session_of(tracer).modes().entered(
        block.ptr(), autocast_device ? Mode::autocast(*autocast_device) : Mode::grad());
  });
  module.def("exit_mode", [](Tracer tracer, py::handle block) {
    session_of(tracer).modes().exited(block.ptr());
  });
  module.def("check_ahead", [](Tracer tracer) -> py::object {
    const std::optional<Check> found = session_of(tracer).check_ahead();
    return found ? py::object(py::make_tuple(found->truth, found->join)) : py::none();
  });
  module.def("excuse_until", [](Tracer tracer, int join, const py::object& excuse) {
    session_of(tracer).excuse_until(join, excuse);
  });
  module.def("excuses", [](Tracer tracer) { return session_of(tracer).excuses(); });
}

}  // namespace

void bind_tracing(py::module_& module) {
  define_proxy(module);
  bind_defaults(module);
  bind_session(module.def_submodule("session"));
  module.def("find_proxy", [](py::handle tree) { return or_none(borrow(find_proxy(tree))); });
  module.def("record_torch_call", record_torch_call);
  module.def("is_watching", Stepper::is_on);
  module.def("watched", call_switched<true>);
  module.def("unwatched", call_switched<false>);
  py::class_<FakeRun>(module, "FakeRun")
      .def(py::init<>())
      .def("__enter__", &FakeRun::enter)
      .def("__exit__", [](FakeRun& self, const py::args&) { self.leave(); });
  py::class_<DispatchTracer>(module, "DispatchTracer")
      .def(py::init<py::object, py::dict, bool, bool>())
      .def(
          "__torch_dispatch__",
          [](py::handle self, py::handle function, py::handle /*types*/, const py::tuple& args,
             py::handle kwargs) {
            return self.cast<DispatchTracer&>().dispatch(self, function, args,
                                                         kwargs.is_none() ? py::handle() : kwargs);
          },
          py::arg("func"), py::arg("types"), py::arg("args"), py::arg("kwargs") = py::none())
      .def("bind_input", &DispatchTracer::bind_input)
      .def("node_for", &DispatchTracer::node_for)
      .def("is_literal", &DispatchTracer::is_literal)
      .def("undo", &DispatchTracer::undo)
      .def_readonly("constants", &DispatchTracer::constants);
}

}  // namespace fxx
