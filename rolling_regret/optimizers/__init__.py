"""Update rules, as optax transformations with explicit states."""
