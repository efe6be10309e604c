"""Dispatcher handlers that fetch only the rows that a rank lacks, so results stay sharded."""
