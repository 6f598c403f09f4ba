"""The README's figure: three learners' worst regret at every window length, on a noisy stream.

docs/regret_curve.png is a copy of the figure that this saves.
"""

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style, wording

CONFIG = {
    "data.generator": "stationary_regression",
    "data.limit": 10_000,
    "learners": ("ogd", "convg_adam", "adam"),
    "step_sizes": (0.02,),
    "regret.every_length": True,
}


def main(config: str | None, overrides: dict[str, object]) -> None:
    """Runs the config, prints each run's peak, and saves the report's figure of the curves."""
    results = rr.run_config(config or CONFIG, common.workdir("regret_curve"), overrides=overrides)
    rows = []
    for run in results.runs:
        if run.summary["status"] == "ok":
            peak = run.regret_curve().peak()
            bounds = wording.format_interval(peak.lower, peak.upper)
            rows.append((run.learner, run.step_size, bounds, f"{peak.window:,}"))
    common.print_table(("learner", "step", "largest regret over root N", "N"), rows)
    with style.apply():
        figure = results.figures()["every_length"]
        figure.suptitle("The certified worst regret of every window length", x=0.01, ha="left")
        common.save(figure, "regret_curve")


if __name__ == "__main__":
    common.run_program(main)
