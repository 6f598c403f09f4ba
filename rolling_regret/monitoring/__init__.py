"""Whether a deployed model has gone wrong, where, and since when: see docs/monitor_method.md.

`monitor` is the metric. It gives each logged model's rows to two detectors, which cut them into
`periods`, and `verdict` decides between their findings:

- `cusum_detector` looks for a shift in each of many `slices` of the data, by the sums in `cusum`.
  It watches the means of `events`, and through `cusum_errors` the `error_sizes`.
- `challenger` learns a correction to the logged scores, which shows a change that is spread too
  thinly for any slice. `auditor` offers it alone, as `rr.audit` and `rr.Auditor`.
"""
