"""`roi_align`, against float64 and torchvision."""

import numpy as np
import pytest
import vision_cases as cases
from conftest import SIMULATED
from support import noise

import nbkern as nk
from nbkern.reference import vision as reference
from nbkern.reference.accuracy import check
from nbkern.vision import roi_align as module

BOXES = np.float32([[0, 0.5, 1, 4, 3], [1, -1, 0, 2.5, 5], [1, 2, 2, 3, 3.5]])


@pytest.mark.parametrize("share", cases.SHARES)
def test_sweep(share, monkeypatch):
    for random, dtype in cases.sweep(share, monkeypatch):
        shape = cases.images_shape(random, 9 if SIMULATED else 40)
        x, keywords = noise(shape, dtype, share, mean=1), cases.roi_align(random, shape, 3 if SIMULATED else 12)
        on_device = cases.arranged(random, x)
        got = nk.roi_align(on_device, **keywords)
        with cases.naming(shape, dtype, on_device.strides, keywords):
            check(got, reference.roi_align(x, **keywords))
            if not SIMULATED:
                cases.agrees_with_torch("roi_align", on_device, keywords, got)


@pytest.mark.parametrize("place", [np.asarray, nk.to_device, np.ndarray.tolist], ids=["host", "device", "lists"])
def test_every_form_of_boxes(place):
    x = noise((3, 2, 5, 6))
    want = reference.roi_align(x, BOXES, 2)
    check(nk.roi_align(x, place(BOXES), 2), want)
    check(nk.roi_align(x, [place(BOXES[rows, 1:]) for rows in np.s_[:1, 1:, :0]], 2), want)
    check(nk.roi_align(x[1], place(BOXES[1:, 1:]), 2), want[1:])
    check(nk.roi_align(x[1:2], place(BOXES[1:, 1:].astype("f2")), 2), want[1:])
    assert nk.roi_align(x, place(BOXES[:0]), (2, 3)).shape == (0, 2, 2, 3)


def test_channels_last_is_kept():
    got = nk.roi_align(nk.zeros((2, 4, 5, 6), channels_last=True), BOXES, 2)
    assert got.strides == nk.empty(got.shape, channels_last=True).strides


@pytest.mark.parametrize("ratio", [-1, 3])
@pytest.mark.parametrize("aligned", [False, True])
def test_samples_on_the_border_count(ratio, aligned):
    x, boxes = (
        noise((1, 1, 4, 4)),
        np.float32([[0, -2, -2, 0, 0], [0, 3, 3, 5, 5], [0, 2.5, -2.5, 5.5, 0.5], [0, 1, 1, 1, 1]]),
    )
    boxes[:, 1:] += aligned / 2
    check(nk.roi_align(x, boxes, 1, 1, ratio, aligned), reference.roi_align(x, boxes, 1, 1, ratio, aligned))


@pytest.mark.parametrize("ratio", [-1, 2])
def test_broken_boxes(ratio):
    x, good = noise((1, 2, 4, 4)), [0, 0, 0, 3, 3]
    broken = [
        [0, np.nan, 0, 1, 1],
        [0, 0, 0, 1, np.inf],
        [1, 0, 0, 1, 1],
        [-1, 0, 0, 1, 1],
        [np.nan, 0, 0, 1, 1],
        [3e9, 0, 0, 1, 1],
    ]
    huge = [
        [0, -1e30, -1e30, 1e30, 1e30],
        [0, -3e38, -3e38, 3e38, 3e38],
        [0, 0, 0, 1e9, 1e9],
        [0, 1e9, 1e9, -1e9, -1e9],
    ]
    got = nk.roi_align(x, nk.to_device(np.float32([good, *broken, *huge])), 2, sampling_ratio=ratio)
    check(got[:1], reference.roi_align(x, [good], 2, sampling_ratio=ratio))
    assert np.isnan(got[1 : 1 + len(broken)]).all() and (np.abs(got[1 + len(broken) :]) < 1e-6).all()
    for box in broken:
        with pytest.raises(ValueError, match=r"roi_align: boxes\[1\] is .*finite.*from 0 to 0"):
            nk.roi_align(x, np.float32([good, box]), 2)


def test_many_boxes_take_several_launches(monkeypatch):
    monkeypatch.setattr(module, "MOST_ELEMENTS", 2 * 32 * 4)
    x = noise((2, 2, 5, 6))
    check(nk.roi_align(x, BOXES, 2), reference.roi_align(x, BOXES, 2))


@pytest.mark.parametrize(
    ("boxes", "words"),
    [
        (BOXES[:, :4], r"boxes has shape \(3, 4\).*x has 2"),
        (BOXES[0], r"boxes has shape \(5,\)"),
        ([0, 0, 3, 3], r"boxes has shape \(4,\)"),
        (BOXES[:, :3], r"boxes has shape \(3, 3\)"),
        ([BOXES, BOXES], r"boxes\[0\] has shape \(3, 5\)"),
        ([BOXES[:, 1:]] * 3, "boxes is a list of 3"),
    ],
)
def test_boxes_of_the_wrong_shape(boxes, words):
    with pytest.raises(ValueError, match=f"roi_align: {words}"):
        nk.roi_align(noise((2, 1, 4, 4)), boxes, 2)
