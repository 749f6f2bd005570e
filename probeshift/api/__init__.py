"""The Python interface for data in memory: arrays, data frames and saved probes."""
