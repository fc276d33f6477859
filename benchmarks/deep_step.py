"""A training step of ResNet-18 and VGG-11 on 32x32 images and one core, beside a bare loop's.

python -m benchmarks.deep_step
"""

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks.step import bare_epoch, restart_with_allocator_settings, seconds
from task.config.plan import Plan
from task.models.builtin import resnet18, vgg11
from task.task import Task
from task.training.devices import CPU
from task.training.learner import Learner

STEPS, REPEATS, SHAPE = 8, 5, (3, 32, 32)


def main() -> None:
    """Time each model at its default batch size, and the bare loop in both memory formats."""
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    for build, batch_size in ((resnet18, 10), (vgg11, 32)):
        count, plan = STEPS * batch_size, Plan(lr=0.005, batch_size=batch_size, epochs=1)
        data = rng.normal(size=(count, *SHAPE)), rng.integers(10, size=count)
        learner = Learner(Task(partial(build, SHAPE, 10), data), CPU, rng)
        inputs, labels = map(learner.on_device, data)
        works: list[Callable[[], object]] = [partial(learner.fit, plan, rng)]
        for order in (torch.contiguous_format, torch.channels_last):
            model = build(SHAPE, 10).to(memory_format=order)
            works.append(partial(bare_epoch, model, inputs, labels, plan))
        trials = [[seconds(work) for work in works] for _ in range(REPEATS)]
        ours, *bare = (1e3 * statistics.median(each) / STEPS for each in zip(*trials, strict=True))
        print(f"{build.__name__}: {ours:.0f} ms a step, and {min(bare):.0f} in a bare loop")


if __name__ == "__main__":
    restart_with_allocator_settings()
    main()
