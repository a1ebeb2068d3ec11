"""The disk, the terminal and other processes."""
