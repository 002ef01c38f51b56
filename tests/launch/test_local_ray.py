"""The private Ray where nothing can be written to the home folder."""

import pytest

from tests.support.launching import guard_run


@pytest.mark.slow
def test_it_starts_with_a_token_of_its_own(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").touch()  # even root cannot make that folder now
    (tmp_path / "train.py").write_text("import os; print('token:', os.environ.get('RAY_AUTH_TOKEN'))")
    unset = dict.fromkeys(["RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"])
    with guard_run("train.py", cwd=tmp_path, HOME=str(home), **unset) as launch:
        assert launch.finish() == 0
    assert "token: None" in launch.output
