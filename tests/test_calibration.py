"""benchmarks/calibrate.py, on times that are made from known constants."""

import calibrate
import torch

PROFILE = calibrate.PROFILE.read_text()
START = calibrate.constants_of(PROFILE)


def test_a_profile_is_written_as_it_is_read():
    doubled = calibrate.with_constants(PROFILE, 2 * START)
    torch.testing.assert_close(calibrate.constants_of(doubled), 2 * START, rtol=0.005, atol=0)
    assert [line.split(",")[0] for line in doubled.splitlines()] == [
        line.split(",")[0] for line in PROFILE.splitlines()
    ]


def test_the_fit_moves_towards_the_constants_that_gave_the_times():
    truth = START * (0.3 * torch.randn(len(START), generator=torch.Generator().manual_seed(0))).exp()
    samples = []
    for i, product in enumerate(calibrate.products(120, seed=0)):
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
