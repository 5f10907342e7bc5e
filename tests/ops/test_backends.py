import shutil
import threading
from pathlib import Path

import pytest
from support import run_python

import torchfast
from torchfast.cli import main


def test_the_context_manager_overrides_the_environment_and_restores_it(monkeypatch):
    monkeypatch.setenv("TORCHFAST_BACKEND", " Torch ")
    assert torchfast.backend() == "torch"
    with pytest.raises(KeyError), torchfast.use_backend("native"):
        assert torchfast.backend() == "native"
        raise KeyError
    assert torchfast.backend() == "torch"


def test_an_override_stays_in_its_thread(monkeypatch):
    monkeypatch.setenv("TORCHFAST_BACKEND", "native")
    seen = []
    with torchfast.use_backend("torch"):
        thread = threading.Thread(target=lambda: seen.append(torchfast.backend()))
        thread.start()
        thread.join()
    assert seen == ["native"]


def test_an_unknown_backend_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="auto, native, torch"), torchfast.use_backend("cuda"):
        pass
    monkeypatch.setenv("TORCHFAST_BACKEND", "fast")
    with pytest.raises(ValueError, match="TORCHFAST_BACKEND is 'fast'"):
        torchfast.backend()


def test_info_names_the_backend_and_the_instruction_set(capsys, monkeypatch):
    monkeypatch.delenv("TORCHFAST_BACKEND", raising=False)
    assert main(["info"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "cpu backend native instruction set" in text
    assert "(torch's)" in text


@pytest.mark.parametrize(
    ("broken", "warnings", "reason"), [(False, 0, "is not compiled"), (True, 1, "did not load")]
)
def test_without_a_working_binary_it_falls_back_and_says_why(tmp_path, broken, warnings, reason):
    package = shutil.copytree(Path(torchfast.__file__).parent, tmp_path / "torchfast")
    for binary in package.glob("ops/_cpu*.so"):
        binary.write_bytes(b"not a library") if broken else binary.unlink()
    output = run_python(
        """
        import warnings, pytest, torch
        import torchfast, torchfast.cli
        average = torch.zeros(1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                torchfast.ema_update_([average], [torch.ones(1)], 0.5)
        with pytest.raises(RuntimeError, match="pip install"), torchfast.use_backend("native"):
            pass
        print(len(caught), average.item(), torchfast.backend())
        torchfast.cli.main(["info"])
        """,
        cwd=tmp_path,
        TORCHFAST_BACKEND="auto",
    )
    assert output.startswith(f"{warnings} 0.75 torch")
    assert reason in output


def test_importing_and_updating_load_nothing_heavy():
    output = run_python("""
        import sys, torch
        before = set(sys.modules)
        import torchfast
        torchfast.ModelEMA(torch.nn.Linear(2, 2)).update()
        heavy = ("torch._dynamo", "rich", "sympy", "torchvision")
        print([name for name in set(sys.modules) - before if name.startswith(heavy)])
        print(torch.cuda.is_initialized())
    """)
    assert output.split() == ["[]", "False"]
