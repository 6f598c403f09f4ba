"""The worst regret of every window length at once. docs/regret.md has the proof."""
