"""One optimiser and one wall-clock training loop for every stage."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from settings import WORK

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
torch.backends.cuda.matmul.allow_tf32 = True

Batch = Sequence[Tensor]
Loss = Callable[..., tuple[Tensor, Tensor]]  # the loss, and figures to log


def save(tensors: dict[str, Tensor], name: str) -> None:
    partial = WORK / f"{name}.partial"
    save_file({key: value.detach().contiguous().cpu() for key, value in tensors.items()}, partial)
    os.replace(partial, path_of(name))


def path_of(name: str) -> Path:
    return WORK / f"{name}.safetensors"


def wait_for(name: str, *keys: str) -> dict[str, Tensor]:
    """Load what another stage writes (all of it, or just `keys`), once it is there."""
    while not path_of(name).exists():
        time.sleep(0.3)
    with safe_open(path_of(name), "pt") as file:
        return {key: file.get_tensor(key).to(DEVICE) for key in keys or file.keys()}


def save_weights(module: nn.Module, name: str) -> None:
    save({key: value.half() for key, value in module.state_dict().items()}, name)


def resume(module: nn.Module, name: str) -> None:
    if path_of(name).exists():
        module.load_state_dict(wait_for(name), strict=False)


class Optimiser:
    """Muon for hidden matrices and Adam for the rest, on one flat buffer so that it needs few kernels."""

    def __init__(self, module: nn.Module, rate: float, decay: float, momentum: float = 0.95) -> None:
        def hidden(name: str, p: Tensor) -> bool:
            wide = p.ndim > 1 and min(len(p), p[0].numel()) >= 32
            return wide and not any(word in name for word in ("embed", "time_mlp", "head"))

        matrices = [p for name, p in module.named_parameters() if hidden(name, p)]
        self.parameters = matrices + [p for name, p in module.named_parameters() if not hidden(name, p)]
        self.peak, self.decay, self.momentum = rate, decay, momentum
        self.flat = torch.cat([p.detach().flatten() for p in self.parameters])
        pieces = self.flat.split([p.numel() for p in self.parameters])
        self.views = [piece.view_as(p) for piece, p in zip(pieces, self.parameters, strict=False)]
        self.split = sum(p.numel() for p in matrices)
        self.mean, self.square = torch.zeros_like(self.flat), torch.zeros_like(self.flat[self.split :])
        self.rate, self.count = torch.zeros((), device=DEVICE), torch.zeros((), device=DEVICE)
        self._stack(matrices)

    def _stack(self, matrices: list[Tensor]) -> None:
        """Index maps that lay the matrices out as a few zero-padded stacks, and back."""
        groups: dict[int, list[Tensor]] = {}
        for p, index in zip(
            matrices, torch.arange(self.split, device=DEVICE).split([p.numel() for p in matrices]), strict=False
        ):
            index = index.view(len(p), -1)
            index = index.T if len(index) > index.shape[1] else index
            groups.setdefault((len(index) > 64) + (len(index) > 256), []).append(index)
        self.stacks = []
        for members in groups.values():
            rows, columns = (max(index.shape[axis] for index in members) for axis in (0, 1))
            stack = torch.full((len(members), rows, columns), self.split, device=DEVICE)
            for slot, index in zip(stack, members, strict=False):
                slot[: len(index), : index.shape[1]] = index
            gain = torch.tensor([0.2 * index.shape[1] ** 0.5 for index in members], device=DEVICE)
            self.stacks.append((stack.int(), gain.view(-1, 1, 1).bfloat16()))
        self.unstack = torch.cat([stack.flatten() for stack, _ in self.stacks]).argsort()[: self.split].int()

    @torch.no_grad()
    def step(self) -> None:
        grad = torch.cat([p.grad.flatten() for p in self.parameters]).nan_to_num_(0, 0, 0)
        grad /= grad.norm().clamp(min=1)
        self.mean.lerp_(grad, 1 - self.momentum)
        ahead = nn.functional.pad(grad[: self.split].lerp(self.mean[: self.split], self.momentum).bfloat16(), (0, 1))
        updates = []
        for stack, gain in self.stacks:
            x = ahead.index_select(0, stack.flatten()).view(stack.shape)
            x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
            for _ in range(5):
                gram = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            updates.append((x * gain).flatten())
        matrices, rest = self.flat[: self.split], self.flat[self.split :]
        matrices.mul_(1 - self.rate * self.decay).sub_(
            torch.cat(updates).index_select(0, self.unstack).float() * self.rate
        )
        self.count += 1
        self.square.lerp_(grad[self.split :] ** 2, 0.01)
        rest -= self.rate * self.mean[self.split :] / ((self.square / (1 - 0.99**self.count)).sqrt() + 1e-10)
        torch._foreach_copy_(self.parameters, self.views)


def mixed(loss: Loss) -> Loss:
    """`loss` in bfloat16 arithmetic."""

    def wrapped(*batch: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(DEVICE.type, torch.bfloat16, cache_enabled=False):
            return loss(*batch)

    return wrapped


def compiled(loss: Loss, example: Batch) -> Loss:
    """Compile `loss` now, on stand-in data, so that it is ready when the real data is."""
    if not CUDA:
        return mixed(loss)
    started, fast = time.time(), torch.compile(mixed(loss), dynamic=False)
    try:
        fast(*example)[0].backward()
    except Exception as error:  # Uncompiled training is slower but gives the same model.
        print("not compiled:", str(error)[:1500], flush=True)
        return mixed(loss)
    print(f"compiled in {time.time() - started:.0f} s", flush=True)
    return fast


def train(
    loss: Loss,
    draw: Callable[[], Batch],
    optimisers: Sequence[Optimiser],
    deadline: float,
    checkpoint: Callable[[], None],
) -> None:
    """Train until the Unix time `deadline`, replaying the whole step as one CUDA graph."""
    batch = [tensor.clone() for tensor in draw()]

    def step() -> Tensor:
        for optimiser in optimisers:
            for parameter in optimiser.parameters:
                parameter.grad = None
        value, figures = loss(*batch)
        value.backward()
        for optimiser in optimisers:
            optimiser.step()
        return figures.detach()

    if CUDA:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            for _ in range(3):
                step()
        with torch.cuda.graph(graph, stream=side):
            figures = step()
    start = logged = time.time()
    steps, logged_steps, total = 0, 0, 0
    while (now := time.time()) < deadline:
        steps += 1
        for target, source in zip(batch, draw(), strict=False):
            target.copy_(source)
        for optimiser in optimisers:
            remaining = (deadline - now) / (deadline - start)
            optimiser.rate.fill_(optimiser.peak * min(steps / 200, 1, 0.01 + remaining / 0.7))
        if CUDA:
            graph.replay()
        else:
            figures = step()
        total = total + figures
        if CUDA and steps % 16 == 0:
            torch.cuda.synchronize()
        if now - logged > min(30, (deadline - start) / 8):
            means = " ".join(f"{value:.4f}" for value in (total / (steps - logged_steps)).tolist())
            pace = (now - logged) / (steps - logged_steps) * 1000
            print(f"{now - start:4.0f} s step {steps} ({pace:.1f} ms) {means}", flush=True)
            logged, logged_steps, total = now, steps, 0
            checkpoint()
    checkpoint()
    print(f"done after {steps} steps", flush=True)


def windows(stream: Tensor, starts: Tensor, length: int) -> Tensor:
    """stream[start : start + length] for every start."""
    return stream[starts[:, None] + torch.arange(length, device=stream.device)]
