"""The paper's and the field's learners on drifting, stationary and adversarial streams.

    rolling-regret --config=configs/benchmark.py --workdir=out/benchmark

To add an optimizer of your own, name it below: `rr.benchmark(lion=optax.lion)`.
"""

import rolling_regret as rr

get_config, learners, sweep = rr.benchmark()
