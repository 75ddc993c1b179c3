"""What `comeagain tune` reads and shows."""
