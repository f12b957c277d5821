"""What outlives a process. A store that is damaged, full or read-only costs time, and is never an error."""
