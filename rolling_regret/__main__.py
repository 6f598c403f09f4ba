"""`python -m rolling_regret`."""

from rolling_regret.launch.main import main

main()
