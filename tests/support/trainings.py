"""Ways to train that a recording must not disturb. Each gives a model and runs it."""

import copy
import pickle
import threading
import warnings

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import trainprobe


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


class Net(nn.Module):
    def __init__(self, middle=None, through=lambda block, x: block(x)):
        super().__init__()
        self.first, self.last, self.through = nn.Linear(8, 8), nn.Linear(8, 8), through
        self.block = middle or nn.Sequential(
            nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.BatchNorm1d(4)
        )

    def forward(self, x):
        return self.last(self.through(self.block, self.first(x)))


def loss_of(model, x):
    return model(x).square().mean()


def under_autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return loss_of(model, x)


def evaluating_under(context):
    def loss(model, x):
        with context():
            seen = model.eval()(x)
        return loss_of(model.train(), x) + seen.clone().sum()

    return loss


def with_thread(model, x):
    results = []
    thread = threading.Thread(target=lambda: results.append(loss_of(model, x)))
    thread.start()
    thread.join()
    return results[0] + loss_of(model, x)


def with_workers(model, x):
    loader = torch.utils.data.DataLoader(
        x.cpu(), 3, True, num_workers=1, multiprocessing_context="fork"
    )
    return sum(loss_of(model, batch.to(x.device)) for batch in loader)


def with_copies(model, x):
    twin, block = copy.deepcopy(model), pickle.loads(pickle.dumps(model.block))
    return loss_of(model, x) + loss_of(twin, x).detach() + block(x).sum().detach()


def with_user_mode(model, x):
    with Counting() as mode:
        loss = loss_of(model, x)
    return loss + mode.count


def with_penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(loss_of(model, x), x, create_graph=True)
    return slope.square().sum()


def with_transforms(model, x):
    def loss(weights, sample):
        return torch.func.functional_call(model, weights, sample).square().mean()

    slopes = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
    return sum(slope.square().sum() for slope in slopes.values())


def complex_algebra(block, x):
    z = torch.complex(x, block(x))
    square = z @ z.mH + torch.eye(4, device=x.device)
    return (torch.linalg.solve(square, z) + torch.linalg.pinv(z).mH).abs()


def hooked():
    model = Net()
    model.block.register_forward_pre_hook(lambda _, args: (args[0] + 1,))
    model.block.register_forward_hook(lambda _, args, out: out * 2)
    model.last.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 3,))
    return model


def scripted():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Net(torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.GELU())))


def encoder():
    return Net(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2))


def padded(block, x):
    mask = torch.arange(4, device=x.device) > torch.arange(len(x), device=x.device)[:, None]
    return block(x, src_key_padding_mask=mask)


def checkpointed(reentrant):
    return lambda: Net(through=lambda block, x: checkpoint(block, x, use_reentrant=reentrant))


def attention():
    heads = nn.MultiheadAttention(8, 2, batch_first=True)
    return Net(heads, lambda block, x: block(x, x, x)[0])


TRAININGS = {
    "dropout, in-place ReLU, BatchNorm": {},
    "autocast": {"loss": under_autocast},
    "reentrant checkpoint": {"build": checkpointed(True)},
    "checkpoint": {"build": checkpointed(False)},
    "custom function": {"build": lambda: Net(through=lambda block, x: Cube.apply(block(x)))},
    "TorchScript": {"build": scripted},
    "no_grad": {"loss": evaluating_under(torch.no_grad)},
    "inference_mode": {"loss": evaluating_under(torch.inference_mode)},
    "fused": {"fused": True},
    "foreach": {"foreach": True},
    "thread": {"loss": with_thread},
    "forked workers": {"loss": with_workers},
    "closure": {"style": "closure"},
    "LBFGS": {"style": "lbfgs"},
    "scaler": {"style": "scaler"},
    "fused scaler": {"style": "scaler", "fused": True},
    "copies": {"loss": with_copies},
    "own hooks": {"build": hooked},
    "user mode": {"loss": with_user_mode},
    "double backward": {"loss": with_penalty},
    "torch.func": {"build": lambda: Net(nn.Tanh()), "loss": with_transforms},
    "encoder": {"build": encoder, "loss": evaluating_under(torch.no_grad)},
    "padded encoder": {
        "build": lambda: Net(encoder().block, padded),
        "loss": evaluating_under(torch.no_grad),
    },
    "attention": {"build": attention, "loss": evaluating_under(torch.inference_mode)},
    "LSTM": {"build": lambda: Net(nn.LSTM(8, 8, 2), lambda block, x: block(x)[0])},
    "complex": {"build": lambda: Net(through=complex_algebra)},
    "lazy": {"build": lambda: Net(nn.LazyLinear(8))},
}


def outcome(folder, depth, device="cpu", build=Net, loss=loss_of, style="", check=False, **adam):
    """Losses, gradients, weights and random state after three steps; unrecorded if no folder."""
    torch.manual_seed(0)
    model, results = build().to(device), []
    optimizer = torch.optim.AdamW(model.parameters(), **adam)
    if style == "lbfgs":
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
    scaler = torch.amp.GradScaler(device, enabled=style == "scaler")

    def step(number):
        x = torch.randn(6, 4, 8, device=device)

        def closure():
            optimizer.zero_grad()
            results.append(loss(model, x))
            overflow = torch.inf if style == "scaler" and number == 1 else 1.0
            scaler.scale(results[-1] * overflow).backward()
            return results[-1]

        if style in ("closure", "lbfgs"):
            optimizer.step(closure)
        else:
            closure()
            scaler.step(optimizer)
            scaler.update()

    if folder is None:
        for number in range(3):
            step(number)
    else:
        with trainprobe.record(model, folder, depth=depth, check=check):
            for number in range(3):
                step(number)
    results += [p.grad for p in model.parameters()] + list(model.state_dict().values())
    results += [torch.get_rng_state(), torch.rand(4, device=device)]
    return [result.detach().cpu().double().numpy().tobytes() for result in results]
