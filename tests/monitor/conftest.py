import pytest

from tests.tiny_bundle import write_tiny_bundle


@pytest.fixture
def write_config(tmp_path):
    """Return a function that writes `monitor.toml` from `text` and `defaults`, and returns its directory."""
    write_tiny_bundle(tmp_path / "bundle", familiar_radius=0.2)

    def configure(text: str, defaults: str = "on_delay = 0.32\noff_delay = 0.64"):
        header = f'json_lines = "events.jsonl"\n[defaults]\nbundle = "bundle"\n{defaults}\n'
        (tmp_path / "monitor.toml").write_text(header + text, "utf-8")
        return tmp_path

    return configure
