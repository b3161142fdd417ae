"""Node classification, link prediction and graph property prediction, each for one run."""

import torch.distributed as dist

from ..config import Config
from ..data.record import Molecules, NodeData
from .graph import GraphTask
from .link import LinkTask
from .node import NodeTask
from .sampled import SampledTask
from .task import Task


def build_task(data: NodeData | Molecules, config: Config, seed: int) -> Task:
    if isinstance(data, Molecules) != (config.task == "graph"):
        raise ValueError(f"--task {config.task} does not apply to {data.name}")
    if dist.is_initialized() and config.task != "node":
        raise ValueError("under torchrun, only --task node is supported")
    if isinstance(data, Molecules):
        return GraphTask(data, config)
    if config.task == "link":
        return LinkTask(data, config)
    return (NodeTask if config.fanout is None else SampledTask)(data, config, seed)
