"""Ways to judge a learner beside its regret."""
