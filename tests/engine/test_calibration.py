"""benchmarks/calibrate.py, on times that are made from known constants."""

import re

import calibrate
import pytest
import torch

PROFILE = calibrate.read_profile("hopper")
START = calibrate.constants_of(PROFILE)


def test_a_profile_is_written_as_it_is_read():
    doubled = calibrate.with_constants(PROFILE, 2 * START)
    torch.testing.assert_close(calibrate.constants_of(doubled), 2 * START, rtol=0.005, atol=0)
    assert re.findall(r"\.(\w+) =", doubled) == re.findall(r"\.(\w+) =", PROFILE)
    assert doubled.split(".device =")[1] == PROFILE.split(".device =")[1]


@pytest.mark.parametrize(
    "path",
    sorted(set(calibrate.PROFILES.glob("*.cpp")) - {calibrate.PROFILES / "profile.cpp"}),
    ids=lambda path: path.stem,
)
def test_a_profile_gives_every_constant(path):
    """The compiler would take a missing one for zero."""
    header = (calibrate.PROFILES / "profile.h").read_text()
    structs = dict(re.findall(r"struct (\w+) \{(.*?)\};", header, re.DOTALL))

    def names(struct):
        for member_type, name in re.findall(r"^  (\w+) (\w+);", structs.get(struct, ""), re.MULTILINE):
            yield name
            yield from names(member_type)

    assert re.findall(r"\.(\w+) =", path.read_text()) == list(names("Profile"))


@pytest.mark.parametrize(("gpu", "architecture"), [("A100", "ampere"), ("L4", "ada"), ("B200", "blackwell")])
def test_another_architecture_gets_a_file_of_its_own(tmp_path, gpu, architecture):
    (tmp_path / "hopper.cpp").write_text(PROFILE)
    path = calibrate.write_profile(calibrate.architecture_of(gpu), 2 * START, tmp_path)
    assert path == tmp_path / f"{architecture}.cpp"
    assert re.findall(r"Architecture::(\w+)", path.read_text()) == [architecture]
    written = calibrate.constants_of(calibrate.read_profile(architecture, tmp_path))
    torch.testing.assert_close(written, 2 * START, rtol=0.005, atol=0)
    assert (tmp_path / "hopper.cpp").read_text() == PROFILE


def test_the_fit_moves_towards_the_constants_that_gave_the_times():
    truth = START * (0.3 * torch.randn(len(START), generator=torch.Generator().manual_seed(0))).exp()
    samples = []
    for i, product in enumerate(calibrate.products(240, seed=0)):
        operands = product.inputs("meta")
        for route in calibrate.contenders(operands, truth, "H100"):
            samples.append(
                calibrate.Sample(i, route, operands, calibrate.estimates(route, operands, truth[None], "H100").item())
            )

    def error(constants):
        ratios = [calibrate.estimates(s.route, s.operands, constants[None], "H100") / s.microseconds for s in samples]
        return torch.cat(ratios).log().std()

    assert error(calibrate.fit(samples, START, "H100", rounds=2)) < 0.6 * error(START)
    assert calibrate.regret(samples, truth, "H100") == 1
