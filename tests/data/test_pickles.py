"""Where pickles look for their classes."""

import pickle

from torchfast.data import ADE20kConfig, EvalTransform, TrainTransform


def test_pickles_find_their_classes():
    for value in (ADE20kConfig(datadir="a"), TrainTransform(flip=1), EvalTransform(8)):
        assert pickle.loads(pickle.dumps(value)) == value
    assert issubclass(TrainTransform, pickle.loads(b"ctorchfast.data.config\nSizes\n."))
