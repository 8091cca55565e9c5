"""Files, processes, the terminal and devices. Only `device` and `host_memory` import torch."""
