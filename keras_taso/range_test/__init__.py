"""`find_learning_rate`."""
