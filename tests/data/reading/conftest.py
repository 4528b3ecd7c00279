import pytest

from samestep.data.reading import file as file_module


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    """So that characters, line endings and records fall across blocks."""
    monkeypatch.setattr(file_module, "BLOCK_BYTES", 61)
