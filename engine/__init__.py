"""The logic of Come Again, on plain typed values: no HTTP and no torch."""
