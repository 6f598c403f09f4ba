"""What is measured of each run: losses, errors, baselines, intervals and regret."""
