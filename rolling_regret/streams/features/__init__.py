"""From parsed rows to features: their columns, their encoding and their scaling."""
