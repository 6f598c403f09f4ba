root: README
subtrees:
  - caption: Start here
    entries:
      - file: docs/README
      - file: docs/tutorial_research
      - file: docs/tutorial_production
      - file: docs/glossary
  - caption: How-to guides
    entries:
      - file: docs/library
      - file: docs/compare
      - file: docs/worst_case
      - file: docs/problems
      - file: docs/research
      - file: docs/command
      - file: docs/time
      - file: docs/serving
      - file: docs/audit
  - caption: Explanations and proofs
    entries:
      - file: docs/regret
      - file: docs/paper
      - file: docs/section6
      - file: docs/auto
      - file: docs/explain
      - file: docs/monitor_method
      - file: docs/benchmarks
      - file: docs/architecture
  - caption: Reference
    entries:
      - file: docs/reference
        entries:
          - file: docs/api/optimizers
          - file: docs/api/problems
          - file: docs/api/learning
          - file: docs/api/judging
          - file: docs/api/sweeps
          - file: docs/api/theory
      - file: docs/keys
      - file: docs/workdir
      - file: docs/data
      - file: docs/ranking
      - file: experiments/README
      - file: benchmarks/README
        title: Benchmark programs
      - file: CHANGELOG
