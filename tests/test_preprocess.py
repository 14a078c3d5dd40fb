"""`preprocess`, against float64, torchvision and Pillow."""

import numpy as np
import pytest
import vision_cases as cases
from conftest import SIMULATED
from PIL import Image
from skimage import data
from support import LAYOUTS, Placed

import nbkern as nk
from nbkern.memory import lanes
from nbkern.memory.layout import same_steps
from nbkern.reference import vision as reference
from nbkern.reference.accuracy import check
from nbkern.runtime.kernel import Kernel
from nbkern.vision import preprocess as module

STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def pixels(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("share", cases.SHARES)
def test_sweep(share, monkeypatch):
    for random, dtype in cases.sweep(share, monkeypatch):
        shapes, keywords = cases.preprocess(random, 20 if SIMULATED else 200)
        images = [random.integers(0, 256, shape, np.uint8) for shape in shapes]
        place, last = cases.pick(random, np.asarray, nk.to_device), cases.pick(random, False, True)
        given = place(np.stack(images)) if len(set(shapes)) == 1 else list(map(place, images))
        got = nk.preprocess(given, **keywords, dtype=dtype, channels_last=last)
        with cases.naming(shapes, dtype, last, keywords):
            assert type(got) is type(place(images[0]))
            assert same_steps(got.shape, got.strides, nk.empty(got.shape, dtype, channels_last=last).strides)
            check(got, reference.preprocess(images, **keywords))
            if not SIMULATED:
                cases.agrees_with_torch("preprocess", images, keywords, got)


@pytest.mark.parametrize("name", ["astronaut"] if SIMULATED else ["astronaut", "coffee", "chelsea", "rocket", "camera"])
def test_photographs_match_pillow(name):
    photograph, size = getattr(data, name)(), 128
    if SIMULATED:
        photograph, size = photograph[80:120, 190:240], 10
    got = nk.preprocess(photograph, size)
    resized = Image.fromarray(photograph).resize(got.shape[:0:-1], Image.Resampling.BILINEAR)
    assert min(got.shape[1:]) == size
    assert np.abs(got - np.atleast_3d(resized).transpose(2, 0, 1) / 255).max() <= 1.5 / 255


VIEWS = {
    "bgr": lambda x: x[..., 2::-1],
    "without alpha": lambda x: x[..., :3],
    "mirrored": lambda x: x[::-1, ::-1, :3],
    "turned": lambda x: x.transpose(1, 0, 2)[..., 1:],
    "planes": lambda x: x.reshape(4, 9, 12).transpose(1, 2, 0)[..., :3],
    "every other": lambda x: x[::2, 1::2, :3],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("place", [np.asarray, nk.to_device], ids=["host", "device"])
def test_views(view, place):
    whole, keywords = pixels(9, 12, 4), {"size": 5, "crop": 4, **STATISTICS}
    image, want = VIEWS[view](place(whole)), reference.preprocess([VIEWS[view](whole)] * 2, **keywords)
    check(nk.preprocess(image, **keywords), want[0])
    check(nk.preprocess([image, image], **keywords), want)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_is_all_that_is_written(layout):
    images = [pixels(5, 7, 3), nk.to_device(pixels(6, 4, 3))]
    out = Placed(np.zeros((2, 3, 3, 4), "f2"), layout)
    assert nk.preprocess(images, (3, 4), dtype="float16", out=out.array) is out.array
    check(out.array, reference.preprocess([np.asarray(each) for each in images], (3, 4)))
    out.assert_untouched(outside_only=True)


def test_a_list_is_one_launch_and_one_upload(monkeypatch):
    monkeypatch.setattr(lanes, "schedule", lambda size, fresh: (3, 192))  # chunks begin and end inside the images
    launches, jobs, configure, over_lanes = [], [], Kernel.configure, lanes._over_lanes
    monkeypatch.setattr(Kernel, "configure", lambda *given: launches.append(1) or configure(*given))
    monkeypatch.setattr(lanes, "_over_lanes", lambda *given: jobs.append(1) or over_lanes(*given))
    images = [pixels(20, 31), pixels(1, 1), pixels(9, 40, 1), pixels(16, 16)]
    check(nk.preprocess(images, 4, crop=(3, 4)), reference.preprocess(images, 4, crop=(3, 4)))
    assert len(launches) == len(jobs) == 1


def test_windows_too_large_for_a_tile():
    images = [pixels(2, 300, 3), pixels(4, 4, 3)]
    check(nk.preprocess(images, (1, 1), **STATISTICS), reference.preprocess(images, (1, 1), **STATISTICS))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("count", [7, 8])
def test_a_large_host_batch_goes_through_the_lanes(monkeypatch, channels_last, count):
    monkeypatch.setattr(module, "STREAMED_BYTES", 0)
    monkeypatch.setattr(lanes, "schedule", lambda size, fresh: (2, 512))
    done, real = [], module.run_on_lanes
    monkeypatch.setattr(module, "run_on_lanes", lambda *given: done.append(real(*given)) or done[-1])
    images = pixels(count, 6, 11, 3)
    check(nk.preprocess(images, (3, 4), channels_last=channels_last), reference.preprocess(images, (3, 4)))
    assert done == [count // 2 * 2] or done == [count]


@pytest.mark.gpu
@pytest.mark.parametrize("listed", [False, True])
def test_many_photographs(listed):
    images = np.stack([np.roll(data.coffee(), 7 * i, 1) for i in range(61)])
    given = [each[i:, 2 * i :] for i, each in enumerate(images)] if listed else images
    got = nk.preprocess(given, 256, crop=224, **STATISTICS, dtype="float16")
    check(got[::6], reference.preprocess(given[::6], 256, crop=224, **STATISTICS))


@pytest.mark.parametrize("listed", [False, True])
def test_in_a_graph(listed):
    images, recorded = pixels(2, 6, 5, 3), nk.zeros((2, 6, 5, 3), "uint8")
    with nk.Graph() as graph:
        got = nk.preprocess(list(recorded) if listed else recorded, 3, **STATISTICS)
    nk.to_device(images, out=recorded)
    graph.replay()
    check(got, reference.preprocess(images, 3, **STATISTICS))


def test_pillow_images_are_upright_rgb(tmp_path):
    colour, turned = Image.fromarray(pixels(4, 6, 3)), Image.Exif()
    turned[0x0112] = 6
    colour.save(tmp_path / "turned.png", exif=turned)
    with Image.open(tmp_path / "turned.png") as opened:
        got = nk.preprocess([opened, colour.quantize(8), colour.convert("L")], (3, 3))
        assert opened.size == (6, 4)
    want = np.rot90(colour, -1), colour.quantize(8).convert("RGB"), colour.convert("L").convert("RGB")
    check(got, reference.preprocess(list(map(np.asarray, want)), (3, 3)))


@pytest.mark.parametrize("mode", cases.MODES[2:])
def test_white_is_at_most_one(mode):
    assert 0.99999 < nk.preprocess(np.full((9, 12), 255, np.uint8), 4, mode=mode).max() <= 1


def test_no_images():
    assert nk.preprocess(pixels(0, 5, 6, 4), 3, crop=2).shape == (0, 4, 2, 2)
    assert nk.preprocess([], 3, crop=2, **STATISTICS).shape == (0, 3, 2, 2)


@pytest.mark.parametrize(
    ("images", "keywords", "exception", "words"),
    [
        (pixels(5, 6, 3), {"crop": 5}, ValueError, r"crop is \(5, 5\).*\(4, 4\)"),
        (pixels(5, 6, 3), {"size": 0}, ValueError, "size is 0"),
        (pixels(5, 6, 3), {"mean": (1, 2)}, ValueError, r"mean has shape \(2,\).*3 channels"),
        (pixels(5, 6, 3), {"std": (1, 0, 1)}, ValueError, "std is .*not zero"),
        (pixels(5, 6, 3), {"mode": "area"}, ValueError, "mode is 'area'"),
        (pixels(5, 6, 3), {"dtype": "uint8"}, TypeError, "dtype has type uint8"),
        (pixels(5, 6, 3), {"out": np.zeros((3, 4, 5), "f4")}, ValueError, "out has shape"),
        (pixels(3, 5, 6), {}, ValueError, r"images has shape \(3, 5, 6\)"),
        (pixels(0, 5, 3), {}, ValueError, "an image has height and width"),
        (pixels(5, 6, 3) / 255, {}, TypeError, "images has type float64"),
        ([pixels(5, 6, 3), pixels(5, 6)], {}, ValueError, r"images\[0\] has 3 channels and images\[1\] has 1"),
        ([pixels(5, 6, 3), pixels(5, 9, 3)], {}, ValueError, r"images\[0\] is resized to .*takes a crop"),
        (["cat.jpg"], {}, TypeError, r"images\[0\] is a str"),
        (Image.new("F", (5, 5)), {}, TypeError, "images has mode F"),
        ([pixels(1, 5, 6, 3)], {}, ValueError, r"images\[0\] has shape"),
    ],
)
def test_bad_arguments(images, keywords, exception, words):
    with pytest.raises(exception, match=f"preprocess: {words}"):
        nk.preprocess(images, **{"size": 4} | keywords)
