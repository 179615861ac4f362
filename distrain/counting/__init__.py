"""Find what a loss is a mean over, which is the weight of its batch among workers and batches."""
