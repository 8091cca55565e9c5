"""A stand-in for CUDA graphs, with which a CPU runs everything around them."""

import torch

from finetune.utils.cuda_graphs import CudaGraphs


class Replayed(CudaGraphs):
    """A replay calls the captured function, with its arguments."""

    def __init__(self, _):
        self._graphs, self.replays, self.peak_bytes = {}, [], 0

    def capture(self, name, work, size=0):
        mode = torch.is_grad_enabled()

        def replay():
            self.replays.append((name, size))
            with torch.set_grad_enabled(mode):
                work()

        self._graphs.setdefault(name, {})[size] = type("Graph", (), {"replay": replay})
