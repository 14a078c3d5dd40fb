"""Runs ResNet-18's first layers over a folder of images on a Dask cluster, and checks them against one process."""

import argparse
import contextlib
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import classify
import cloudpickle
import numpy as np
from classify import Layer, Weights, fold, stem
from distributed import Client, LocalCluster, Nanny
from numba import cuda
from safetensors import SafetensorError
from safetensors.numpy import load_file

import nbkern as nk
from nbkern.reference.accuracy import AccuracyError, check

Features = dict[Path, np.ndarray | str]
"""For each file its feature maps, or why it has none."""

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# Other machines have nbkern, but not this folder.
cloudpickle.register_pickle_by_value(classify)


def features(paths: Sequence[Path], layer: Layer, side: int) -> Features:
    """One task. Only the files' names travel to the worker."""
    found: Features = {}
    photographs = {}
    for path in paths:
        try:
            photographs[path] = nk.read_image(path)
        except OSError as error:
            found[path] = str(error)
    if photographs:
        images = nk.empty((len(photographs), 3, side, side), layer[0].dtype, channels_last=True)
        nk.preprocess(
            list(photographs.values()), side * 8 // 7, crop=side, mean=MEAN, std=STD, dtype=images.dtype, out=images
        )
        found.update(zip(photographs, nk.to_host(stem(images, layer)), strict=True))
    return found


def random_weights() -> Weights:
    random = np.random.default_rng(0)
    norm = {f"bn1.{name}": random.uniform(0.5, 1.5, 64) for name in ("weight", "bias", "running_mean", "running_var")}
    return {"conv1.weight": random.normal(0, 0.1, (64, 3, 7, 7)), **norm}


def local_cluster(workers: int | None) -> LocalCluster:
    """Each worker process sees one of this machine's GPUs. More workers than GPUs share them in turn."""
    count, visible = len(cuda.gpus), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else list(map(str, range(count)))

    class OnOneGpu(Nanny):
        def __init__(self, *arguments: Any, name: int, **options: Any) -> None:
            super().__init__(*arguments, name=name, env={"CUDA_VISIBLE_DEVICES": gpus[name % len(gpus)]}, **options)

    return LocalCluster(
        n_workers=workers or len(gpus),
        threads_per_worker=2,  # one decodes files while the other waits for the GPU
        worker_class=OnOneGpu,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its status pages cannot be turned off
    )


def on_cluster(client: Client, batches: Sequence[Sequence[Path]], layer: Layer, side: int) -> Iterator[Features]:
    """Each batch's features, in order. Only a few are asked for ahead, so that results do not pile up."""
    # As arguments the arrays would travel with every task, and be unpickled on the scheduler, which may have no GPU.
    (shared,) = client.scatter([layer], broadcast=True, hash=False)
    ahead, running = 2 * sum(client.nthreads().values()), deque[Any]()
    for batch in batches:
        running.append(client.submit(features, batch, shared, side, pure=False))
        if len(running) > ahead:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def compare(path: Path, got: np.ndarray | str, want: np.ndarray | str) -> bool:
    """Whether the bits are the same. GPUs of different models may round differently, but no more than that."""
    if isinstance(got, str) or isinstance(want, str):
        sys.exit(f"the workers must see the same files at the same paths: {got if isinstance(got, str) else want}")
    try:
        check(got, want)
    except AccuracyError as error:
        sys.exit(f"{path} differs between the cluster and one process: {error}")
    return np.array_equal(got, want)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The exit status is 1 if the results differ.")
    parser.add_argument("folder", type=Path, help="searched with its subfolders; other files are named and skipped")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, help="processes to start on this machine (default: one for each GPU)")
    where.add_argument("--scheduler", metavar="ADDRESS", help="join this running cluster instead")
    parser.add_argument("--weights", metavar="FILE", type=Path, help="a ResNet's model.safetensors (default: random)")
    parser.add_argument("--out", metavar="FOLDER", type=Path, help="save each image's features there, as NAME.npy")
    parser.add_argument("--dtype", choices=("float16", "float32"), default="float16")
    parser.add_argument("--size", type=int, default=224, help="the side that images are cropped to")
    parser.add_argument("--batch", type=int, default=32, help="files in a task")
    options = parser.parse_args(arguments)
    if min(options.size, options.batch, 1 if options.workers is None else options.workers) < 1:
        parser.error("--workers, --size and --batch must be at least 1")
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if not nk.is_available():
        sys.exit("This example needs a GPU; `nbkern info` says what is here.")
    folder = options.folder.resolve()
    paths = sorted(filter(Path.is_file, folder.rglob("*")))
    batches = [paths[start : start + options.batch] for start in range(0, len(paths), options.batch)]
    try:
        weights = load_file(options.weights) if options.weights else random_weights()
        layer = fold(weights, options.dtype, "conv1", "bn1")
    except KeyError as error:
        sys.exit(f"cannot load {options.weights}: it lacks {error}")
    except (OSError, ValueError, SafetensorError) as error:
        sys.exit(f"cannot load {options.weights}: {error}")

    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    identical = []
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(Client(options.scheduler or stack.enter_context(local_cluster(options.workers))))
        client.wait_for_workers(1, timeout=60)
        for address, gpu in client.run(lambda: (nk.device_info().name, os.getenv("CUDA_VISIBLE_DEVICES"))).items():
            print("worker {} on {}, CUDA_VISIBLE_DEVICES={}".format(address, *gpu), flush=True)
        for batch, theirs in zip(batches, on_cluster(client, batches, layer, options.size), strict=True):
            for path, ours in features(batch, layer, options.size).items():
                if isinstance(ours, str) and isinstance(theirs[path], str):
                    print(f"skipped: {ours}", file=sys.stderr)
                    continue
                identical.append(compare(path, theirs[path], ours))
                if options.out:
                    saved = options.out / f"{path.relative_to(folder)}.npy"
                    saved.parent.mkdir(parents=True, exist_ok=True)
                    np.save(saved, theirs[path])
    if not identical:
        sys.exit(f"{options.folder} has no images")
    print(f"{len(identical)} images match the single-process result, {sum(identical)} of them bit for bit")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:  # the address is wrong, nothing answers, or --out cannot be written
        sys.exit(str(error))
