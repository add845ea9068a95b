"""Saving and restoring the global generators."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from xltrain._utils import random_state


@given(st.lists(st.sampled_from(["normal", "uniform", "seed", "capture", "restore"]), max_size=30))
def test_the_captured_state_is_numpys_own_after_any_draws(actions):
    np.random.seed(0)
    saved = random_state.capture()
    for action in actions:
        if action == "capture":
            saved = random_state.capture()
            np.testing.assert_equal(saved[2], np.random.get_state())
        elif action == "restore":
            random_state.restore(saved)
            np.testing.assert_equal(saved[2], np.random.get_state())
        elif action == "seed":
            np.random.seed(1)
        else:
            getattr(np.random, action)()
    np.testing.assert_equal(random_state.capture()[2], np.random.get_state())
