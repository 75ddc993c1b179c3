"""One module for each `comeagain` command."""
