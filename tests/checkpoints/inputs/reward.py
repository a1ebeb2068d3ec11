def checksum(completion, row):
    """Differs between almost any two replies, so that every group has a gradient."""
    return sum(map(ord, completion)) % 11 / 4
