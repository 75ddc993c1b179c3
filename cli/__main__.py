"""Runs `comeagain` as `python -m comeagain.cli`."""

from .main import main

if __name__ == "__main__":
    main()
