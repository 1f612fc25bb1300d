"""PyTorch's CUDA graphs, as src/fxx/targets/cuda/graph.h wants them."""

# mypy: allow-untyped-calls
import functools
import weakref

import torch


class _Lane:
    """What the graphs that are captured on one stream share."""

    def __init__(self, stream: int) -> None:
        self.stream = torch.cuda.ExternalStream(stream)
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._workspaces = torch.cuda.MemPool()

    def prepare_cublas(self) -> None:
        """Graphs keep the addresses of its workspaces, which anyone may free, as Inductor does.

        In a pool of their own, that memory is never given to anything else.
        """
        with torch.cuda.use_mem_pool(self._workspaces), torch.autocast("cuda", enabled=False):
            matrix = torch.ones(8, 8, device="cuda")
            torch.addmm(matrix[0], matrix.mm(matrix), matrix)


_lane_of = functools.cache(_Lane)


class CudaGraph:
    """Making one also makes `stream` the current one."""

    def __init__(self, stream: int) -> None:
        self._lane = _lane_of(stream)
        self._graph = torch.cuda.CUDAGraph()
        self.replay = self._graph.replay
        torch.cuda.set_stream(self._lane.stream)
        self._lane.prepare_cublas()

    def begin_capture(self) -> None:
        # A pool goes with its last graph.
        sibling = next(iter(self._lane.graphs), None)
        self._graph.capture_begin(sibling and sibling.pool(), capture_error_mode="thread_local")

    def end_capture(self) -> None:
        self._graph.capture_end()
        self._lane.graphs.add(self._graph)
