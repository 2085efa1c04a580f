"""Work that runs beside its caller: background tasks and child processes."""
