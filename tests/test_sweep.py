"""`nbkern bench --sweep`."""

import inspect
import json

import pytest
from conftest import SIMULATED
from support import run_python

import nbkern as nk
from nbkern.cli import main
from nbkern.cli.sweep import show
from nbkern.cli.sweep.draws import DRAWS, Draw
from nbkern.cli.sweep.verify import require_accuracy, types_of
from nbkern.reference.accuracy import AccuracyError

NOT_COMPUTING = (
    "asarray current_stream device device_info empty empty_cache is_available pinned_empty prefetch read_image stream "
    "synchronize"
)


def test_every_operation_has_draws():
    public = {name for name, each in vars(nk).items() if inspect.isfunction(each)}
    assert set(DRAWS) == public - set(NOT_COMPUTING.split()) | {"SGD", "Adam", "AdamW", "TernaryWeight"}


def test_a_seed_fixes_the_draws_and_they_have_every_size():
    for name in DRAWS:
        one, again, other = ([str(Draw(seed, name, i).trial()) for i in range(20)] for seed in (1, 1, 2))
        assert one == again != other
        assert {Draw(1, name, i).size for i in range(20)} == {"tiny", "middle", "large"}


@pytest.mark.spawns
def test_draws_of_every_size_are_valid_calls():
    code = """
        from nbkern.cli.ptx import stand_in_for_cublas
        from nbkern.cli.sweep.draws import DRAWS, Draw
        from nbkern.cli.sweep.measure import compile_for
        from nbkern.runtime import offline

        stand_in_for_cublas(driver := offline.start(90))
        for draw in (Draw(3, name, number) for name in DRAWS for number in (0, 19)):
            with driver.watching() as steps:
                compile_for(draw)
            assert steps, draw
        print(len(DRAWS))
    """
    assert run_python(code=code, NUMBA_ENABLE_CUDASIM=None).stdout == f"{len(DRAWS)}\n"


def test_the_table_starts_with_the_furthest_beyond_its_limit(capsys):
    def case(name, size, time, limit):
        common = {"call": "float32[4]", "interface": "Array", "peer": 10, "floor": None, "draw": 0}
        common |= {"bytes": 16, "workspace": time}
        return {"operation": name, "size": size, "time": time, "limit": limit, **common}

    cases = [case("exp", "tiny", 12, 1.25), case("log", "middle", 90, None), case("sqrt", "large", 11.5, 1.1)]
    show({"gpu": "GPU", "seed": 5, "cases": cases, "wrong": [], "skipped": ["sum"]})
    out = capsys.readouterr().out
    assert out.index("sqrt") < out.index("exp") < out.index("is in log") == out.index("log") - 6 and "float32[4]" in out
    assert "1 take more than 1.1." in out and "0 take more than 1.25." in out and "1 were skipped" in out


def test_the_check_finds_wrong_results():
    torch = pytest.importorskip("torch")
    exact = torch.linspace(1, 2, 1 << 18)
    right, one_off = exact.bfloat16(), exact.bfloat16()
    one_off[-1] = 0

    def verify(results, peer=(right,)):
        require_accuracy(results, (exact,) * len(peer), types_of(peer), lambda: peer)

    verify((right,))
    for results, peer, message in (
        ((one_off,), (right,), "at the worst element"),
        ((-exact,), (right * torch.inf,), "the error is 2"),
        ((right,), (exact,), "the type is bfloat16"),
        ((right,), (right, right), "there are 1 results"),
    ):
        with pytest.raises(AccuracyError, match=message):
            verify(results, peer)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sweep nothing", "no operation 'nothing'"),
        ("--sweep --draws 0", "--draws is 0"),
        ("--sweep --plot x.png", "does not go with --sweep"),
        ("--seed 1", "go with --sweep"),
        *[("--sweep add", "a real GPU")] * SIMULATED,
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.spawns
@pytest.mark.parametrize("holds_gil", [False, True])
def test_a_stuck_draw_ends_the_sweep(tmp_path, holds_gil):
    code = f"""
        import ctypes, pathlib, sys
        from nbkern.cli import sweep

        def stuck():
            (ctypes.PyDLL if {holds_gil} else ctypes.CDLL)(None).sleep(200)

        report = {{"gpu": "GPU", "seed": 1, "cases": [], "wrong": [], "skipped": ["earlier"]}}
        sweep._PATIENCE_SECONDS, path = 1.5, pathlib.Path(sys.argv[1])
        with sweep.watched(sweep.Draw(1, "exp", 0), report, path):
            pass
        with sweep.watched(sweep.Draw(1, "relu", 3), report, path):
            stuck()
    """
    done = run_python(tmp_path / "sweep.json", code=code, expect=1)
    assert "in stuck" in done.stderr and "exp, draw" not in done.stderr
    if not holds_gil:
        assert "FAILED: relu, draw 3: " in done.stderr and "1 draws failed" in done.stdout
        assert json.loads((tmp_path / "sweep.json").read_text())["skipped"] == ["earlier"]


def test_list(capsys):
    assert main(["bench", "--sweep", "--list"]) == 0
    assert capsys.readouterr().out.split() == list(DRAWS)


@pytest.mark.gpu
@pytest.mark.spawns
def test_a_short_sweep(tmp_path):
    pytest.importorskip("torchvision")
    path = tmp_path / "sweep.json"
    done = run_python("-m", "nbkern", "bench", "--sweep", "relu", "--draws", 2, "--seed", 7, "--json", path)
    report = json.loads(path.read_text())
    assert "seed 7" in done.stdout and not report["wrong"]
    assert {each["interface"] for each in report["cases"]} == {"Array", "graph", "tensor", "NumPy"}
