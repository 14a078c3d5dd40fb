"""`nbkern ptx`, and planning with no GPU."""

import re

import pytest
from support import ROOT, run_python

import nbkern as nk
from nbkern.cli import main
from nbkern.runtime import offline


@pytest.mark.spawns
def test_it_prints_each_of_the_rows_own_kernels_once(capfd, monkeypatch):
    monkeypatch.setenv("NBKERN_ARCHITECTURE", "75")
    assert main(["ptx", "elementwise: GELU", "own kernel, linear, bf", "32 x 32", "upload 1", "--arch", "sm_90"]) == 0
    printed, complaints = capfd.readouterr()
    assert complaints == "" and "NumbaEnv" not in printed
    assert "132 multiprocessors" in printed.partition("\n")[0]
    assert "32, nk.Array\n// - cuBLAS multiplies float32 32 x 32 x 32\n" in printed
    assert "1 GiB\n// - the driver copies from the host to the GPU\n" in printed
    assert "12345 x 10007\n// - kernel 1, nbkern_walk_rows, above\n" in printed
    assert re.findall(r"\.entry (\w+)", printed) == ["nbkern_walk_rows", "nbkern_hopper_gemm"]
    assert re.findall(r"\.target (\w+)", printed) == ["sm_90", "sm_90a"]


@pytest.mark.spawns
@pytest.mark.parametrize("architecture", [75, 90])
def test_every_row_plans_without_its_memory_or_its_peers(architecture):
    code = f"""
        import importlib, pathlib
        from nbkern.cli import bench, ptx
        from nbkern.cli.bench import case
        case.installed, case.library = lambda peer: True, None  # as if the peers were there, but unusable
        for name in [name for name in vars(bench) if name.endswith("_rows")] + ["rows"]:
            importlib.reload(getattr(bench, name))
        ptx.Kernel.ptx = lambda kernel, architecture: "// PTX"
        ptx.show({architecture}, [])
        peak_kib = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        assert int(peak_kib) < 1 << 20
    """
    printed = run_python(code=code, NUMBA_ENABLE_CUDASIM=None, NBKERN_ARCHITECTURE=None).stdout
    rows = [each for each in printed.split("\n\n")[1:] if not each.startswith("// Kernel")]
    assert len(rows) > 250 and all("\n// - " in each for each in rows)
    assert "torch arrays" in printed
    assert ("hopper_gemm" in printed, "takes sm_89 or newer" in printed) == (architecture == 90, architecture == 75)


@pytest.mark.spawns
def test_an_unknown_word(capfd):
    assert main(["ptx", "add", "nonsense", "--arch", "sm_120"]) == 2
    assert capfd.readouterr() == ("", "nbkern ptx: no row has the word 'nonsense'; nbkern bench --list names them\n")


@pytest.mark.parametrize("name", ["sm_70", "sm_91", "hopper"])
def test_an_unknown_architecture(name, capsys):
    assert main(["ptx", "add", "--arch", name]) == 2
    assert re.search(rf"--arch is '{name}'; it takes sm_75, .*, sm_120\n", capsys.readouterr().err)


def test_a_process_that_has_a_device_keeps_it():
    nk.device_info()
    with pytest.raises(RuntimeError, match="takes a new process"):
        offline.start(90)
    assert not offline.is_offline()


def test_the_manual_lists_the_models():
    page = (ROOT / "docs/command-line.md").read_text()
    for architecture, gpu in offline.MODELS.items():
        assert f"| `sm_{architecture}` | {gpu.name} | {gpu.multiprocessors} | {gpu.shared_kib} KiB |" in page
