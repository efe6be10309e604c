"""The largest input that is read. Each limit lies well above what real datasets hold."""

MAX_PIXELS = 256_000_000  # the largest phone photos have 200 million
MAX_ROW_BYTES = 256 * 2**20  # a row may hold its images; also the limit for one download
MAX_CHARACTERS = 2_000_000  # of one conversation; the model's context holds about 500,000
MAX_NESTING = 100
MAX_IMAGES = 256
MAX_EPOCH_GROWTH = 1000  # of a weighted mix, over the number of its rows
