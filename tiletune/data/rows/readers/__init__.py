"""A reader for each use of a row: to train on, to prefer, or to answer."""
