import pytest
from workloads import build, conv_bn_pairs, race_pairs


@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet-50"])
def test_fuse_pairs(race, name):
    race_pairs(race, f"`fuse_pairs_`, {name}", conv_bn_pairs(build(name)), must=2, aim=5)


def test_fuse_pairs_grows_linearly(race):
    pairs = [pair for _ in range(10) for pair in conv_bn_pairs(build("ResNet-50"))]
    race_pairs(race, "`fuse_pairs_`, 10 x ResNet-50", pairs, rounds=7)
