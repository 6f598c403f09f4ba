import numpy as np
import pytest
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.scan import late_labels


@pytest.mark.parametrize("delay", [0, 1, 4, 30])
@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_each_sample_is_scored_and_learnt_after_the_delay_however_it_is_cut(delay, kind):
    expected = []
    for sample in range(20):
        expected += [(sample, False)] + [(sample - delay, True)] * (sample >= delay)

    waiting, played = None, []
    for part in np.split(np.arange(20), [1, 3, 3, 12]):
        chunk = {"x": kind(part[:, None] + 1.0)}, part
        waiting, (features, labels), learn = late_labels.interleave(waiting, chunk, delay)
        np.testing.assert_array_equal(chunks.dense(features["x"])[:, 0], labels + 1)
        played += zip(labels, learn, strict=True)
    assert played == expected


def test_a_negative_delay_is_refused():
    with pytest.raises(errors.InputError, match="label_delay"):
        late_labels.interleave(None, (np.zeros((2, 1)), np.zeros(2)), -1)
