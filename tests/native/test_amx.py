"""AMX's emulation, what only the real build shows, and how a variant is chosen. Other tests run the amx kernels."""

import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from mtnlg.errors import MtnlgError
from mtnlg.native import builds
from mtnlg.native.variants import FOR_TESTS, VARIANTS
from mtnlg_serve.backends.cpu import library
from mtnlg_train import devices
from mtnlg_train.layers import native
from support.variants import EMULATED, TESTED_VARIANTS, built

pytestmark = [pytest.mark.slow, pytest.mark.skipif("amx" not in VARIANTS, reason="needs x86")]
needs_avx512 = pytest.mark.skipif(EMULATED not in TESTED_VARIANTS, reason="needs AVX-512 with VNNI")
ON_A_XEON = "int8 d77d55c34a345b44\nbf16 7f275e095eb28d30\n"


def hashes_program(variant, folder):
    flags, source = (VARIANTS | FOR_TESTS)[variant].compiler_flags, Path(__file__).with_name("amx_hashes.c")
    subprocess.run(["gcc", *flags, source, "-o", folder / "hashes"], check=True)
    return lambda *mistake: subprocess.run([folder / "hashes", *mistake], capture_output=True, text=True, cwd=folder)


@pytest.fixture(scope="module")
def emulated_hashes(tmp_path_factory):
    return hashes_program(EMULATED, tmp_path_factory.mktemp("hashes"))


@needs_avx512
def test_the_emulation_has_the_hardwares_bits(emulated_hashes):
    assert emulated_hashes().stdout == ON_A_XEON


@pytest.mark.skipif("amx" not in TESTED_VARIANTS, reason="needs AMX")
def test_this_cpu_has_them_too(tmp_path):
    assert hashes_program("amx", tmp_path)().stdout == ON_A_XEON


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        ("no permission", "not asked for permission"),
        ("ended", "loaded no shapes"),
        ("other thread", "loaded no shapes"),
        ("other shapes", "not 16 rows"),
        ("invalid shapes", "invalid shapes"),
    ],
)
@needs_avx512
def test_the_emulation_faults(emulated_hashes, mistake, fault):
    result = emulated_hashes(mistake)
    assert result.returncode < 0
    assert fault in result.stderr


@pytest.mark.parametrize(("folder", "products"), [(library.FOLDER, {"tdpbsud"}), (native._FOLDER, set())])
def test_the_real_build_has_the_instructions(folder, products):
    code = subprocess.check_output(["objdump", "-d", builds.library_path(folder, "amx")], text=True)
    used = set(re.findall(r"\b(?:tdp\w+|\w+tilecfg|tile(?:loadd|stored|zero))\b", code))
    assert used == {"ldtilecfg", "sttilecfg", "tileloadd", "tilestored", "tilezero", "tdpbf16ps", *products}
    # AT&T's order: the weights, the inputs, the sums.
    assert "tdpbf16ps %tmm6,%tmm4,%tmm0" in code


@pytest.mark.parametrize("variant", [name for name in TESTED_VARIANTS if name != "portable"])
def test_any_variant_can_be_the_one_that_amx_is_compared_with(variant):
    for ours, theirs in zip(library._sample(built(variant)), library._sample("portable"), strict=True):
        assert math.dist(ours, theirs) <= builds._SAMPLE_TOLERANCE * math.hypot(*theirs)


def pretend(monkeypatch, vendor, without=()):
    flags = " ".join(flag for flag in VARIANTS["amx"].cpu_flags if flag not in without)
    monkeypatch.setattr(builds, "_cpu_info", lambda: f"vendor_id\t: {vendor}\nflags\t\t: {flags}\n")


@pytest.mark.parametrize(
    ("vendor", "without", "order"),
    [
        ("GenuineIntel", [], ["amx", "avx512", "avx512bf16"]),
        ("GenuineIntel", ["amx_tile"], ["avx512", "avx512bf16", "avx2"]),
        ("AuthenticAMD", ["amx_tile"], ["avx512bf16", "avx512", "avx2"]),
    ],
)
def test_variants_are_ranked_by_speed(monkeypatch, vendor, without, order):
    pretend(monkeypatch, vendor, without)
    if EMULATED in TESTED_VARIANTS:
        built(EMULATED)
    for usable in (library.usable_variants(), native.usable_variants()):
        assert usable == [*order, *usable[3:]]
        assert EMULATED not in usable


@pytest.mark.skipif("amx" in TESTED_VARIANTS, reason="Linux would agree")
@needs_avx512
def test_the_next_variant_runs_where_linux_refuses(monkeypatch):
    pretend(monkeypatch, "GenuineIntel")
    monkeypatch.setattr(devices, "chosen_variant", native.chosen_variant.__wrapped__)
    assert library.choose_variant(None) == "avx512"
    assert "Linux refused" in library.variant_warning(None)
    assert re.match(r"cpu \(avx512\b.*Linux refused", devices.describe_device(torch.device("cpu")))
    with pytest.raises(MtnlgError, match="Linux refused"):
        library.choose_variant("amx")


@pytest.mark.parametrize(("module", "name"), [(library, "FOLDER"), (native, "_FOLDER")], ids=["server", "trainer"])
@needs_avx512
def test_amx_is_chosen_only_if_it_agrees_with_the_next_variant(monkeypatch, tmp_path, module, name):
    for source, target in ((built(EMULATED), "amx"), ("avx512", "avx512")):
        shutil.copy(builds.library_path(getattr(module, name), source), tmp_path / f"_kernels_{target}.so")
    monkeypatch.setattr(module, name, tmp_path)
    pretend(monkeypatch, "GenuineIntel")
    sample = getattr(module._sample, "__wrapped__", module._sample)
    assert builds.choose(tmp_path, sample) == ("amx", None)
    for wrong in (float("nan"), 1e3):

        def spoilt(variant, wrong=wrong):
            *others, last = sample(variant)
            return [*others, [*last[:-1], wrong] if variant == "amx" else last]

        variant, warning = builds.choose(tmp_path, spoilt)
        assert variant == "avx512"
        assert "differ from those of the avx512 kernels" in warning
