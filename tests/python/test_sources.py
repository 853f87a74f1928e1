"""Whose code a file is."""

from memplan._base.sources import classify


def test_a_library_is_known_in_any_folder_that_pip_installed_it_to(tmp_path, monkeypatch):
    (tmp_path / "peft-0.21.0.dist-info").mkdir()
    (tmp_path / "mine.egg-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert classify(f"{tmp_path}/peft/tuners/lora.py") == ("peft/tuners/lora.py", False)
    for own in ("mine/model.py", "peft.py", "work/peft/lora.py"):
        assert classify(f"{tmp_path}/{own}") == (f"{tmp_path}/{own}", True)
