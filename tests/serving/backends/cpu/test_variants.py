import subprocess
import sys

import pytest

from mtnlg.errors import MtnlgError
from mtnlg.native.variants import VARIANTS, Variant
from mtnlg_serve.backends.cpu import library


def test_every_variant_was_built():
    """The other tests cover the variants that exist, so a failed build would pass unseen."""
    assert [name for name in VARIANTS if library.library_path(name) is None] == []


def test_the_default_is_the_first_that_the_cpu_can_run(monkeypatch):
    for name in list(VARIANTS)[:-1]:
        monkeypatch.setitem(VARIANTS, name, Variant(("avx9000",)))
    assert library.choose_variant(None) == "portable"


def test_a_variant_that_cannot_run_is_refused_with_the_reason(monkeypatch, tmp_path):
    with pytest.raises(MtnlgError, match=r"no kernels called 'sse'.*portable"):
        library.choose_variant("sse")
    monkeypatch.setitem(VARIANTS, "future", Variant(("avx9000",)))
    with pytest.raises(MtnlgError, match="need avx9000, which this CPU lacks"):
        library.choose_variant("future")
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    assert library.choose_variant(None) is None
    with pytest.raises(MtnlgError, match="not built"):
        library.choose_variant("portable")


def test_choosing_does_not_import_torch():
    code = f"import sys, {library.__name__} as library; library.choose_variant(None); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
