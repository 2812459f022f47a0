"""Training as a job: child processes, their files, and who watches them."""
