from benchmarks.soak import soak


def test_a_short_soak(lab):
    injected, steps, _, _ = soak(lab, faults=10, size=4, seed=3)
    assert injected.total() == 10 and len(injected) > 2 and steps >= 10
