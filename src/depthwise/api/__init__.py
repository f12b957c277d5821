"""The public functions and plans, which take arrays of any library."""
