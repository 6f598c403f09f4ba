"""`python -m rolling_regret`."""

from rolling_regret.cli.main import main

main()
