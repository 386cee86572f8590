"""The byte-level mutation that several fuzz targets share."""


def mutate_bytes(provider, data):
    """Return `data` after up to six overwrites, insertions, deletions or truncations."""
    for _ in range(provider.ConsumeIntInRange(1, 6)):
        offset, size = provider.ConsumeIntInRange(0, len(data)), provider.ConsumeIntInRange(0, 24)
        removed_size = provider.PickValueInList([size, size, size, 0, 1, len(data)])
        data = data[:offset] + provider.ConsumeBytes(size) + data[offset + removed_size :]
    return data
