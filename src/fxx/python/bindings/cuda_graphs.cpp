// `torch.cuda.CUDAGraph` is libtorch's class, in the one form that needs no CUDA headers.
#include "fxx/python/bindings/bindings.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/targets/cuda/graph.h"

namespace fxx {
namespace {

class TorchGraph final : public cuda::Graph {
 public:
  explicit TorchGraph(cuda::Handle stream) {
    const py::gil_scoped_acquire gil;
    graph_ = hooks().CudaGraph(reinterpret_cast<uintptr_t>(stream));
  }
  TorchGraph(const TorchGraph&) = delete;
  TorchGraph& operator=(const TorchGraph&) = delete;
  ~TorchGraph() override {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_XDECREF(graph_.release().ptr());
    PyGILState_Release(state);
  }

  void begin_capture() override { call("begin_capture"); }
  void end_capture() override { call("end_capture"); }
  void replay() override { call("replay"); }

 private:
  void call(const char* method) {
    const py::gil_scoped_acquire gil;
    graph_.attr(method)();
  }

  py::object graph_;
};

}  // namespace

void provide_cuda_graphs() {
  // A thread that holds the GIL could wait for a lane whose holder waits for the GIL.
  cuda::Graph::is_available = [] { return PyGILState_Check() == 0; };
  cuda::Graph::create = [](cuda::Handle stream) -> std::unique_ptr<cuda::Graph> {
    return std::make_unique<TorchGraph>(stream);
  };
}

}  // namespace fxx
