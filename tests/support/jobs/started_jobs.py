"""Trainings whose ranks a real launcher starts. Each argument of the script is run as code."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist

STEPS = 2


def batches(rank=0):
    return [torch.full((2, 4), step + rank + 1.0) for step in range(STEPS)]


def fit(model, optimizer, rank, backward=torch.Tensor.backward):
    for x in batches(rank):
        optimizer.zero_grad()
        backward(model(x).square().sum())
        optimizer.step()


def built():
    model = torch.nn.Linear(4, 4)
    return model, torch.optim.SGD(model.parameters(), 0.01)


def rank_from_variables():
    dist.init_process_group("gloo")
    model, optimizer = built()
    fit(torch.nn.parallel.DistributedDataParallel(model), optimizer, dist.get_rank())
    dist.barrier()


def launch(*launcher, program="rank_from_variables()"):
    subprocess.run([sys.executable, "-m", *launcher, __file__, program], check=True)


def accelerated():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    fit(*accelerator.prepare(*built()), accelerator.process_index, accelerator.backward)
    accelerator.wait_for_everyone()


def with_fabric(fabric):
    fit(*fabric.setup(*built()), fabric.global_rank, fabric.backward)


if "lightning" in " ".join(sys.argv):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, batch):
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)


def lightning_trainer(strategy):
    module = Module()
    module.layer(torch.ones(4))  # each rank makes this trial before it knows its rank
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_steps=STEPS, **off
    )
    trainer.fit(module, torch.utils.data.DataLoader(batches() * 2, num_workers=1))


def start_ray():
    """On loopback, with nothing that reports or asks anywhere."""
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    import ray

    # Even without the dashboard and usage statistics, this server asks which cloud it is in.
    assert ray._private.node.Node.start_api_server
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    ray.init(
        "local",
        num_cpus=1,
        resources={"TPU": 0},  # whose detection would ask too
        include_dashboard=False,
        object_store_memory=80 << 20,
        _temp_dir=os.path.join(os.environ["TMPDIR"], "r"),
    )
    return ray


class Worker:
    def join(self, rank, port):
        os.environ.update(
            RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
        )
        dist.init_process_group("gloo")

    def generate(self):
        with torch.no_grad():
            torch.nn.Linear(3, 3)(torch.ones(3))

    def train(self):
        model, optimizer = built()
        fit(torch.nn.parallel.DistributedDataParallel(model), optimizer, dist.get_rank())


class AsyncWorker(Worker):
    async def wait(self):
        """With this, Ray runs all methods on another thread."""


def actors(ray, kind=Worker, port=29500, **options):
    group = [ray.remote(kind).options(num_cpus=0, **options).remote() for _ in range(2)]
    ray.get([each.join.remote(rank, port) for rank, each in enumerate(group)])
    return group


def call(ray, group, method):
    ray.get([getattr(each, method).remote() for each in group])


def generate_then_train(ray):
    """As in reinforcement learning, two jobs of one size. Ray kills the one that has trained."""
    generators = actors(ray, port=29501)
    call(ray, generators, "generate")
    trainers = actors(ray, AsyncWorker, runtime_env={"env_vars": {"PYTHONPATH": "elsewhere"}})
    call(ray, trainers, "train")
    ray.kill(trainers[0])
    ray.shutdown()


if __name__ == "__main__":
    exec(sys.argv[-1])
