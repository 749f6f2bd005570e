import sys

import pytest

from probeshift.errors import InputError, UnknownComponentError
from probeshift.registry import Registry


def test_names_are_sorted_by_order_then_alphabetically():
    registry = Registry("codec")
    for name, order in [("zlib", 1000), ("lzma", 1000), ("zstd", 1)]:
        assert registry.register(name, name.upper(), order=order) == name.upper()
    assert registry.list_names() == ["zstd", "lzma", "zlib"]
    assert registry.get("lzma") == "LZMA"
    registry.unregister("lzma")
    assert "lzma" not in registry and registry.list_names() == ["zstd", "zlib"]


def test_duplicate_name_is_rejected_and_keeps_first_component():
    registry = Registry("codec")
    registry.register("zlib", 1)
    with pytest.raises(ValueError, match="codec 'zlib' is already registered"):
        registry.register("zlib", 2)
    assert registry.get("zlib") == 1


def test_unknown_name_error_lists_registered_names():
    registry = Registry("codec")
    registry.register("zlib", 1)
    registry.register("lzma", 2)
    registry.validate_names(["lzma", "zlib"])
    with pytest.raises(
        UnknownComponentError, match=r"Unknown codec 'gzip'\. Choose from: lzma, zlib\."
    ) as error:
        registry.validate_names(["zlib", "gzip"])
    assert isinstance(error.value, InputError)


def test_package_modules_are_imported_on_first_lookup(tmp_path, monkeypatch, request):
    package_directory = tmp_path / "sample_codecs"
    package_directory.mkdir()
    (package_directory / "__init__.py").write_text(
        "from probeshift.registry import Registry\nCODECS = Registry('codec', __name__)\n"
    )
    (package_directory / "first.py").write_text(
        "from sample_codecs import CODECS\nCODECS.register('first', 1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(
        lambda: [sys.modules.pop(name, None) for name in ("sample_codecs", "sample_codecs.first")]
    )
    registry = __import__("sample_codecs").CODECS
    assert "sample_codecs.first" not in sys.modules
    assert registry.list_names() == registry.list_names() == ["first"]
