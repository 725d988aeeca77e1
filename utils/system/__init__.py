"""Files, threads, temporary storage, progress and the log."""
