"""Trains a multi-layer perceptron on scikit-learn's handwritten digits, with nbkern alone.

The forward and backward passes are in float16, with dynamic loss scaling. The whole step is one graph, so the host
never waits for it. Needs the `examples` extra, and PyTorch for --compare.
"""

import argparse
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import nbkern as nk

WIDTHS = 64, 256, 256, 10
BATCH = 64
PEAK_LR = 3e-3
FIRST_SCALE = 2.0**24  # too high for float16, so the first steps overflow and are skipped
PATIENCE = 200


@nk.fuse
def rescale(scale: float, streak: float, overflowed: bool) -> tuple[float, float, float]:
    """Halves the loss scale on overflow, and doubles it after a run of good steps. Also gives its inverse."""
    streak = 0 if overflowed else streak + 1
    scale = scale / 2 if overflowed else scale * 2 if streak % PATIENCE == 0 else scale
    return scale, 1 / scale, streak


class Network:
    def __init__(self, widths: Sequence[int], batch: int, random: np.random.Generator) -> None:
        initial = []
        for inputs, outputs in itertools.pairwise(widths):
            initial += [random.normal(0, math.sqrt(2 / inputs), (outputs, inputs)), np.zeros(outputs)]
        self.masters = [nk.to_device(each, "float32") for each in initial]
        self.weights = nk.cast_many(self.masters, "float16")
        decay = [0.05 if each.ndim == 2 else 0 for each in initial]
        self.optimizer = nk.AdamW(self.masters, lr=PEAK_LR, weight_decay=decay, copies=self.weights)
        self.scale, self.unscale = (nk.to_device(np.float32(each)) for each in (FIRST_SCALE, 1 / FIRST_SCALE))
        self.streak, self.total_loss = nk.zeros(()), nk.zeros(())
        self.x, self.labels = nk.zeros((batch, widths[0]), "float16"), nk.zeros(batch, "int64")
        with nk.Graph() as self.graph:
            self._step()

    def forward(self, x: nk.Array) -> list[nk.Array]:
        """Each layer's input, and then the logits."""
        values = [x]
        for i in range(0, len(self.weights), 2):
            activation = "relu" if i + 2 < len(self.weights) else None
            values.append(nk.linear(values[-1], self.weights[i], self.weights[i + 1], activation=activation))
        return values

    def _step(self) -> None:
        *inputs, logits = self.forward(self.x)
        loss, upstream = nk.cross_entropy(logits, self.labels, return_grad=True, grad_scale=self.scale)
        grads: list[nk.Array] = []
        for layer, x in reversed(list(enumerate(inputs))):
            grads = [upstream.T @ x, nk.sum(upstream, axis=0), *grads]
            if layer:
                upstream = nk.relu_grad(x, upstream @ self.weights[2 * layer])
        overflowed = nk.any_nonfinite(grads)
        self.optimizer.step(grads, grad_scale=self.unscale, skip=overflowed)
        rescale(self.scale, self.streak, overflowed, out=(self.scale, self.unscale, self.streak))
        self.total_loss += loss

    def train(self, x: nk.Array, labels: nk.Array) -> None:
        nk.copy(x, out=self.x)
        nk.copy(labels, out=self.labels)
        self.graph.replay()

    def accuracy(self, x: np.ndarray, labels: np.ndarray) -> float:
        return float(nk.mean(nk.argmax(self.forward(nk.to_device(x))[-1], axis=1) == labels))


def fit(network: Network, x: np.ndarray, labels: np.ndarray, epochs: int, random: np.random.Generator) -> list[float]:
    """Each epoch's mean loss."""
    batch, losses = len(network.x), []
    steps = len(x) // batch
    for epoch in (bar := trange(epochs, unit="epoch")):
        network.optimizer.lr = PEAK_LR * (1 + math.cos(math.pi * epoch / epochs)) / 2  # the graph sees it
        order = random.permutation(len(x))[: steps * batch].reshape(steps, batch)
        network.total_loss[...] = 0
        for pair in zip(nk.to_device(x[order]), nk.to_device(labels[order]), strict=True):
            network.train(*pair)
        losses.append(float(network.total_loss) / steps)
        bar.set_postfix(loss=f"{losses[-1]:.4f}", scale=f"{float(network.scale):g}")
    return losses


def pytorch_steps(x: nk.Array, labels: nk.Array) -> dict[str, Callable[[], None]]:
    """The same step in PyTorch with its fused AdamW: eagerly, and as a CUDA graph."""
    import torch

    layers = [part for pair in itertools.pairwise(WIDTHS) for part in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    model, scaler = torch.nn.Sequential(*layers[:-1]).cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_LR, fused=True, capturable=True)
    batch = [torch.from_dlpack(each).clone() for each in (x, labels)]
    recorded, graph = [each.clone() for each in batch], torch.cuda.CUDAGraph()

    def step(x: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    def replay() -> None:
        for target, source in zip(recorded, batch, strict=True):
            target.copy_(source)
        graph.replay()

    with torch.cuda.stream(torch.cuda.Stream()):
        step(*recorded)
    with torch.cuda.graph(graph):
        step(*recorded)
    return {"PyTorch, eager": lambda: step(*batch), "PyTorch, CUDA graph": replay}


def compare(network: Network) -> None:
    x, labels = network.x.copy(), network.labels.copy()
    steps = {"nbkern": lambda: network.train(x, labels)} | pytorch_steps(x, labels)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _, (name, step) in itertools.product(range(9), steps.items()):
        nk.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            step()
        nk.synchronize()
        times[name].append((time.perf_counter() - start) / 100)
    for name, each in times.items():
        print(f"{name}: {1e6 * statistics.median(each):.0f} microseconds a step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--plot", type=Path, default="digits-loss.png", help="where to save the loss curve")
    parser.add_argument("--compare", action="store_true", help="also time the step beside PyTorch's")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs takes 1 or more")
    if not options.plot.parent.is_dir():
        parser.error(f"there is no folder {options.plot.parent} for --plot")
    if not nk.is_available() or nk.device_info().simulated:
        sys.exit("This example needs a GPU; `nbkern info` says what is here.")

    pixels, digits = load_digits(return_X_y=True)
    x, held_x, labels, held_labels = train_test_split(
        (pixels / 16).astype(np.float16), digits, test_size=0.25, random_state=0, stratify=digits
    )
    random = np.random.default_rng(0)
    network = Network(WIDTHS, BATCH, random)
    losses = fit(network, x, labels, options.epochs, random)
    skipped = options.epochs * (len(x) // BATCH) - network.optimizer.steps
    print(f"{network.accuracy(held_x, held_labels):.1%} of {len(held_x)} held-out digits are right")
    print(f"{skipped} steps overflowed and were skipped")

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Epoch", ylabel="Training loss", title="Handwritten digits in float16")
    axes.semilogy(range(1, len(losses) + 1), losses)
    figure.savefig(options.plot)
    print(f"The loss curve is in {options.plot}")
    if options.compare:
        compare(network)


if __name__ == "__main__":
    main()
