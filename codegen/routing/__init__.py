"""The choice of each row's largest values, and the sort of integers of a small range."""
