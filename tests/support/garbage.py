import gc


def collect_garbage_seldom():
    """Call it after the imports. By default, collections take a tenth of the tests' time."""
    gc.freeze()  # which also spares a forked rank from copying every page of the server's
    gc.set_threshold(50_000)
