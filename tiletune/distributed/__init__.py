"""The device mesh, collectives, the parallelisms, and the watchdog that detects a stall."""
